"""A detector's side of explanations: each box is a claim."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from data.boxes.index import BoxSample, class_key
from fedsilo_core.errors import UserError, unknown_name
from models.detector.boxes import best_overlap, decode
from models.detector.drawing import MIN_SCORE
from models.detector.network import Canvas, Detector, Scan
from models.optional import Claim, Evidence
from models.task import Prediction, device_of

SAME_OBJECT_IOU = 0.5
_NEAR_IOU = 0.3  # looser, or nudging a box aside would pass for removing it
_NEAR_MISSES = 2


@dataclass
class BoxClaim(Claim):
    """That an object of a class lies in a box, with a score from `MIN_SCORE` up."""

    text: str
    said: bool
    present: bool
    topic: str
    box: list[float]
    detector: Detector
    label: int
    image_size: tuple[int, int]

    def score(self, scan: Scan) -> Tensor:
        """The class's logit minus the background's, for the box held fixed."""
        logits = self.detector.regions(scan.features, self._box(scan)).logits[0, 0]
        return logits[self.label] - logits[-1]

    def lead(self, scan: Scan) -> Tensor:
        """Over all proposals that end up at the box, since any of them can take its place."""
        box = self._box(scan)
        near = best_overlap(scan.proposals, box)[0] > (0.1 if self.present else SAME_OBJECT_IOU)
        if not self.present and not near.any():
            # The second stage sees nothing that the first does not propose.
            fit = best_overlap(scan.anchors.boxes[None], box)[0]
            proposed = scan.objectness[fit >= 0.9 * fit.max()].logsumexp(0)
            return F.softplus(-proposed) + F.softplus(-self.score(scan))
        proposals = torch.cat([box, scan.proposals[near][None]], 1)
        regions = self.detector.regions(scan.features, proposals)
        gaussians = regions.gaussians[:, :, self.label].detach()
        boxes = decode(gaussians[..., :4], proposals, self.detector.settings.region_weights)
        logs = regions.logits.log_softmax(-1)
        others = logs.index_fill(-1, torch.tensor(self.label, device=logs.device), -math.inf)
        # The log-odds of the class, less those at which p·(1 − mean v) meets the threshold.
        needed = MIN_SCORE / (1 - gaussians[..., 4:].sigmoid().mean(-1))
        leads = logs[..., self.label] - others.logsumexp(-1) - needed.logit(0.01)
        if not self.present:
            return -leads[0, 1:].max()
        counts = best_overlap(boxes, box)[0] >= _NEAR_IOU
        counts[0, 0] = True
        # The value is the best proposal's, and the gradient lowers all that come close to it.
        soft = leads[counts].logsumexp(0)
        return soft + (leads[counts].max() - soft).detach()

    def holds(self, prediction: Prediction) -> bool:
        return (self._best_score(prediction) >= MIN_SCORE) == self.present

    def outcome(self, prediction: Prediction) -> str:
        if not (score := self._best_score(prediction)):
            return f"No {self.topic} here."
        verdict = "marked" if score >= MIN_SCORE else f"too low to be marked (below {MIN_SCORE})"
        return f"{self.topic}, score {_figure(score)}: {verdict}."

    def _best_score(self, prediction: Prediction) -> float:
        box = torch.tensor([[self.box]]) * torch.tensor(self.image_size * 2)
        alike = [found for found in prediction["detections"] if found["label"] == self.topic]
        boxes = torch.tensor([found["box"] for found in alike]).view(1, -1, 4)
        overlaps = zip(alike, best_overlap(boxes, box)[0][0].tolist(), strict=True)
        return max((found["score"] for found, iou in overlaps if iou >= SAME_OBJECT_IOU), default=0)

    def _box(self, scan: Scan) -> Tensor:
        return (scan.sizes.new_tensor(self.box) * scan.sizes.repeat(1, 2))[None]


class DetectionEvidence(Evidence):
    noun = "box"
    blends = (0.75,)  # each costs a backward pass for every box, and one does well

    def __init__(
        self, detector: Detector, classes: Sequence[str], resize: Callable[[Tensor], Tensor]
    ) -> None:
        self._detector, self._classes, self._resize = detector.eval(), classes, resize
        self.backbone = detector.backbone

    def pixels(self, image: Tensor) -> Tensor:
        return self._resize(image).to(device_of(self._detector)).float()

    def read(self, pixels: Tensor) -> Scan:
        strides, mean = self._detector.settings.strides, self.backbone.mean
        height, width = pixels.shape[1:]
        margins = (0, -width % strides[-1], 0, -height % strides[-1])
        canvas = Canvas(F.pad(pixels - mean, margins) + mean, pixels.new_tensor([[width, height]]))
        return self._detector.scan(canvas, training=False)

    def claims(self, image: Tensor, prediction: Prediction, wanted: Sequence[str]) -> list[Claim]:
        """The boxes that are drawn, then the best of those that fell short."""
        size = (image.shape[2], image.shape[1])
        claims = [
            self._claim(found["label"], found["box"], size, found["score"])
            for found in prediction["detections"]
        ]
        misses = [claim for claim in claims if not claim.said and claim.holds(prediction)]
        asked = [self._claim(*self._parse(request, size), size) for request in wanted]
        return [*(claim for claim in claims if claim.said), *misses[:_NEAR_MISSES], *asked]

    def findings(self, sample: BoxSample) -> Iterable[str]:
        return {self._classes[label] for label in sample.labels[~sample.crowd]}

    def _claim(
        self, name: str, box: Sequence[float], size: tuple[int, int], score: float = 0
    ) -> BoxClaim:
        said, label = score >= MIN_SCORE, self._classes.index(name)
        text = f"{name}, score {_figure(score)}" if score else name
        shares = [value / side for value, side in zip(box, size * 2, strict=True)]
        return BoxClaim(text, said, said, name, shares, self._detector, label, size)

    def _parse(self, request: str, size: tuple[int, int]) -> tuple[str, list[float]]:
        classes = {class_key(name): name for name in self._classes}
        name, _, place = request.rpartition("@")
        try:
            x1, y1, x2, y2 = box = [float(part) for part in place.split(",")]
        except ValueError:
            raise UserError(
                f"cannot induce '{request}': name a class and a box in the image's pixels, such "
                f"as {self._classes[0]}@10,20,60,80"
            ) from None
        if class_key(name) not in classes:
            raise UserError(unknown_name("class", name, classes.values()))
        if not (0 <= x1 < x2 <= size[0] and 0 <= y1 < y2 <= size[1]):
            raise UserError(
                f"cannot induce '{request}': x1,y1,x2,y2 must be a box within the image, "
                f"which has {size[0]} by {size[1]} pixels"
            )
        return classes[class_key(name)], box


def _figure(score: float) -> str:
    """Rounded down, so that a score below the threshold never reads as meeting it."""
    return f"{math.floor(100 * score) / 100:.2f}"
