"""A round of local training: supervised, then with an EMA teacher on the unlabelled target.

Probabilistic Teacher (Chen et al. 2022) learns from all of the teacher's detections, softly.
Unbiased Teacher (Liu et al. 2021) takes the confident ones as labels, for classes only.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedsilo_core.wire import Tensors
from models.detector import views
from models.detector.boxes import PADDING, Detections, Truth
from models.detector.losses import Losses, anchor_losses, region_losses, teacher_losses
from models.detector.network import Detector, Scan
from models.detector.settings import DetectorTraining
from models.roles import copy_tensors, load_tensors, moving_keys, roles_of
from models.task import Batch, Forward, Learner

PROBABILISTIC, UNBIASED = "probabilistic-teacher", "unbiased-teacher"


class Teacher:
    """A moving average of the student, in float32."""

    def __init__(self, student: Detector, memory: Tensors) -> None:
        self.model = copy.deepcopy(student).requires_grad_(False).eval()
        load_tensors(self.model, memory)
        self.keys = moving_keys(roles_of(student))
        own, students = self.model.state_dict(), student.state_dict()
        averaged = [key for key in self.keys if own[key].is_floating_point()]
        self._own = [own[key] for key in averaged]
        self._students = [students[key] for key in averaged]

    def follow(self, share: float) -> None:
        torch._foreach_lerp_(self._own, self._students, share)


class DetectorLearner(Learner):
    def __init__(
        self, model: Detector, training: DetectorTraining, adaptation: str, memory: Tensors
    ) -> None:
        self.model = model
        self.training = training
        self.adaptation = adaptation
        self.teacher = Teacher(model, memory) if memory else None

    def wants_target(self, step: int) -> bool:
        return self.adaptation != "none" and step >= self.training.steps(self.training.burn_in)

    def forward(self, batch: Batch, step: int) -> Forward:
        adapting = self.wants_target(step)
        if adapting and self.teacher is None:  # before a training pass moves the statistics
            self.teacher = Teacher(self.model, {})
        seen = self._source_views(batch.images, adapting)
        truth = views.truth_of([*batch.samples] * (len(seen) // len(batch.images)), seen)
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

    def memory(self) -> Tensors:
        if self.teacher and self.training.keep_teacher:
            return copy_tensors(self.teacher.model, self.teacher.keys)
        return {}

    def companions(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher.model} if self.teacher else {}

    def _source_views(self, images: Sequence[Tensor], adapting: bool) -> list[views.View]:
        kinds, smallest = self.training.source_views, self.training.zoom_out
        weak = [views.weak(self.model, image) for image in images]
        seen = []
        if kinds != "weak":
            seen += [
                views.strong(views.zoom_out(v, smallest), self.training.solarise) for v in weak
            ]
        if kinds != "strong":
            # Beside strong views, the weak ones are zoomed during burn-in only.
            keep_size = adapting and kinds == "both"
            seen += weak if keep_size else [views.zoom_out(view, smallest) for view in weak]
        return seen

    def _target_losses(self, teacher: Detector, images: Sequence[Tensor]) -> Losses:
        weak = [views.weak(self.model, image) for image in images]
        pseudo = teacher.detect(views.paint(teacher, weak), training=True)
        # The teacher's boxes are in the weak views, so the strong views map from those.
        zoomed = [
            views.zoom_out(views.View(v.pixels, v.size), self.training.target_zoom_out)
            for v in weak
        ]
        strong = [views.strong(view, self.training.solarise) for view in zoomed]
        pseudo = pseudo._replace(boxes=views.follow(pseudo.boxes, strong))
        scan = self.model.scan(views.paint(self.model, strong), training=True)
        if self.adaptation == PROBABILISTIC:
            return teacher_losses(self.model, scan, pseudo, self.training)
        return self._hard_label_losses(scan, pseudo)

    def _hard_label_losses(self, scan: Scan, pseudo: Detections) -> Losses:
        probability = pseudo.logits.softmax(-1).gather(-1, pseudo.labels.clamp(min=0)[..., None])
        sure = probability > self.training.pseudo_threshold
        truth = Truth(pseudo.boxes * sure, torch.where(sure[..., 0], pseudo.labels, PADDING))
        regions, _ = region_losses(
            self.model, scan, truth, self.training, self.training.focal_exponent
        )
        anchors = anchor_losses(scan, truth, self.training)
        return {"rpn_class": anchors["rpn_class"], "roi_class": regions["roi_class"]}
