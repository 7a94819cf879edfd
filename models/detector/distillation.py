"""Distilling an ensemble of detectors.

Every teacher scores the same anchors and the student's own proposals, so their outputs can be
averaged directly: no boxes are matched, and no threshold drops the uncertain ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from models.detector import formulas, views
from models.detector.network import Canvas, Detector


def ensemble_divergence(
    student: Detector, teachers: Sequence[Detector], images: Sequence[Tensor], regions: int
) -> Tensor:
    """KL from the teachers' mean output, for classes and boxes in both stages.

    The second stage sees each image's best `regions` proposals.
    """
    canvas = views.paint(student, [views.weak(student, image) for image in images])
    scan = student.scan(canvas, training=True)
    boxes, real = scan.proposals[:, :regions], scan.is_proposal[:, :regions]
    found = student.regions(scan.features, boxes)
    outputs = zip(*(_outputs(teacher, canvas, boxes) for teacher in teachers), strict=True)
    objects, anchor_boxes, classes, region_boxes = (torch.stack(o).mean(0) for o in outputs)

    # Nearly all anchors are plain background, so their sum is divided by the expected objects.
    by_anchor = _class_divergence(_two_classes(scan.objectness), objects)
    by_anchor = by_anchor + objects[..., 0] * _box_divergence(scan.gaussians, anchor_boxes)
    by_class = classes[..., :-1] * _box_divergence(found.gaussians, region_boxes)
    by_region = _class_divergence(found.logits, classes) + by_class.sum(-1)
    first_stage = by_anchor.sum() / objects[..., 0].sum().clamp(min=1)
    return first_stage + (by_region * real).sum() / real.sum().clamp(min=1)


@torch.no_grad()
def _outputs(teacher: Detector, canvas: Canvas, boxes: Tensor) -> tuple[Tensor, ...]:
    """Class probabilities and box moments, of the anchors and then of the regions."""
    maps = teacher.maps(canvas)
    objectness, gaussians = teacher.proposal_head(maps)
    found = teacher.regions(maps[0], boxes)
    objects, classes = _two_classes(objectness).softmax(-1), found.logits.softmax(-1)
    return objects, _moments(gaussians), classes, _moments(found.gaussians)


def _two_classes(objectness: Tensor) -> Tensor:
    return functional.pad(objectness[..., None], (0, 1))


def _moments(gaussians: Tensor) -> Tensor:
    return torch.cat([gaussians[..., :4], gaussians[..., 4:].sigmoid()], -1)


def _class_divergence(logits: Tensor, probabilities: Tensor) -> Tensor:
    return functional.kl_div(logits.log_softmax(-1), probabilities, reduction="none").sum(-1)


def _box_divergence(gaussians: Tensor, moments: Tensor) -> Tensor:
    return formulas.gaussian_divergence(moments[..., :4], moments[..., 4:], gaussians).mean(-1)
