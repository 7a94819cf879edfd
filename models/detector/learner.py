"""A round of local training: supervised, then with an EMA teacher on the unlabelled target.

Probabilistic Teacher (Chen et al. 2022) learns from all of the teacher's detections, softly.
Unbiased Teacher (Liu et al. 2021) takes the confident ones as labels, for classes only.
"""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from models.detector import views
from models.detector.boxes import PADDING, Detections, Truth
from models.detector.losses import Losses, anchor_losses, region_losses, teacher_losses
from models.detector.network import Detector, Scan
from models.detector.settings import DetectorTraining
from models.roles import moving_keys, roles_of
from models.task import Batch, Forward, Learner

PROBABILISTIC, UNBIASED = "probabilistic-teacher", "unbiased-teacher"


class Teacher:
    """A moving average of the student, in float32. Each round makes a new one."""

    def __init__(self, student: Detector) -> None:
        self.model = copy.deepcopy(student).requires_grad_(False).eval()
        own, students = self.model.state_dict(), student.state_dict()
        averaged = [key for key in moving_keys(roles_of(student)) if own[key].is_floating_point()]
        self._own = [own[key] for key in averaged]
        self._students = [students[key] for key in averaged]

    def follow(self, share: float) -> None:
        torch._foreach_lerp_(self._own, self._students, share)


class DetectorLearner(Learner):
    def __init__(self, model: Detector, training: DetectorTraining, adaptation: str) -> None:
        self.model = model
        self.training = training
        self.adaptation = adaptation
        self.teacher: Teacher | None = None
        self._restyles = adaptation != "none" and training.restyle > 0

    def wants_target(self, step: int) -> bool:
        return self._restyles or self._has_teacher(step)

    def forward(self, batch: Batch, step: int) -> Forward:
        adapting = self._has_teacher(step)
        if adapting and self.teacher is None:  # before a training pass moves the statistics
            self.teacher = Teacher(self.model)
        seen = self._source_views(batch, adapting)
        times = len(seen) // len(batch.images)
        truth = views.truth_of([*batch.samples] * times, batch.images * times, seen)
        scan = self.model.scan(views.paint(self.model, seen), training=True)
        focal = self.training.focal_exponent if adapting and self.adaptation == UNBIASED else 0.0
        losses, instances = region_losses(self.model, scan, truth, self.training, focal)
        losses = anchor_losses(scan, truth, self.training) | losses
        if adapting and self.teacher:
            found = self._target_losses(self.teacher.model, batch.target_images)
            weight = self.training.target_weight
            losses |= {f"target_{name}": weight * loss for name, loss in found.items()}
        return Forward(losses, self.model.pool(scan.features, scan.sizes), instances)

    def after_step(self, step: int) -> None:
        if self.teacher:
            self.teacher.follow(self.training.ema_update)

    def companions(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher.model} if self.teacher else {}

    def _has_teacher(self, step: int) -> bool:
        return self.adaptation != "none" and step >= self.training.steps(self.training.burn_in)

    def _source_views(self, batch: Batch, adapting: bool) -> list[views.View]:
        training, kinds = self.training, self.training.source_views
        weak = [views.weak(self.model, image) for image in batch.images]
        if self._restyles:
            pairs = zip(weak, batch.target_images, strict=True)
            weak = [views.restyled(view, style, training.restyle) for view, style in pairs]
        objects = list(map(views.boxes_in, batch.samples, batch.images))

        def zoomed() -> Iterator[views.View]:
            for view, boxes in zip(weak, objects, strict=True):
                yield views.zoomed(view, training.zoom, training.window, boxes)

        seen = []
        if kinds != "weak":
            seen += [views.strong(view, training.colours, training) for view in zoomed()]
        if kinds != "strong":
            # Beside strong views, the weak ones are zoomed during burn-in only.
            seen += weak if adapting and kinds == "both" else zoomed()
        return seen

    def _target_losses(self, teacher: Detector, images: Sequence[Tensor]) -> Losses:
        training = self.training
        weak = [views.weak(self.model, image) for image in images]
        pseudo = teacher.detect(views.paint(teacher, weak), training=True)
        strong = []
        for view, objects in zip(weak, self._objects(pseudo), strict=True):
            # The teacher's boxes are in the weak views, so the strong views map from those.
            view = views.View(view.pixels, view.size)
            view = views.zoomed(view, training.zoom, training.window, objects)
            view = views.strong(view, training.target_colours, training)
            strong.append(views.masked(self.model, view, training.target_mask))
        pseudo = pseudo._replace(boxes=views.follow(pseudo.boxes, strong))
        scan = self.model.scan(views.paint(self.model, strong), training=True)
        if self.adaptation == PROBABILISTIC:
            return teacher_losses(self.model, scan, pseudo, training)
        return self._hard_label_losses(scan, pseudo)

    def _objects(self, pseudo: Detections) -> list[np.ndarray]:
        """For placing a window. Without one they are not read, as that waits for a GPU."""
        if not any(self.training.window):
            return [np.zeros((0, 4))] * len(pseudo.boxes)
        is_object = (pseudo.logits.argmax(-1) == pseudo.labels).cpu()
        return [b[rows].numpy() for b, rows in zip(pseudo.boxes.cpu(), is_object, strict=True)]

    def _hard_label_losses(self, scan: Scan, pseudo: Detections) -> Losses:
        probability = pseudo.logits.softmax(-1).gather(-1, pseudo.labels.clamp(min=0)[..., None])
        sure = (probability > self.training.pseudo_threshold) & pseudo.boxes.any(-1, keepdim=True)
        truth = Truth(pseudo.boxes * sure, torch.where(sure[..., 0], pseudo.labels, PADDING))
        regions, _ = region_losses(
            self.model, scan, truth, self.training, self.training.focal_exponent
        )
        anchors = anchor_losses(scan, truth, self.training)
        return {"rpn_class": anchors["rpn_class"], "roi_class": regions["roi_class"]}
