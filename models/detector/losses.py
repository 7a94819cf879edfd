"""The detector's four losses, against labels and against a teacher's uncertain detections."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from models.detector import formulas
from models.detector.boxes import (
    PADDING,
    Detections,
    Truth,
    best_overlap,
    encode,
    outside_crowds,
    sample,
    take,
)
from models.detector.network import ANCHOR_WEIGHTS, Detector, Regions, Scan
from models.detector.settings import DetectorTraining
from models.task import Instances

Losses = dict[str, Tensor]
REGION_IOU = 0.5
POSITIVE_SHARE = 0.25


def anchor_losses(scan: Scan, truth: Truth, training: DetectorTraining) -> Losses:
    """Over a sample of each image's anchors, divided by the sample's full size."""
    anchors = scan.anchors.boxes.detach()
    matches = scan.anchors.match(truth.boxes)
    low, high = training.anchor_iou
    positive = (matches.iou >= high) | matches.is_best
    negative = (matches.iou < low) & ~positive & outside_crowds(anchors[None], truth.crowds)
    count = training.anchors_sampled
    rows, drawn = _draw(positive, negative, matches.row, truth, count, training)
    positive = take(positive, rows) & drawn

    objectness = take(scan.objectness, rows)
    by_class = binary_cross_entropy_with_logits(objectness, positive.float(), reduction="none")
    offsets = encode(take(truth.boxes, take(matches.row, rows)), anchors[rows], ANCHOR_WEIGHTS)
    by_box = formulas.gaussian_loss(offsets, take(scan.gaussians, rows)).sum(-1)
    total = count * len(rows)
    return {"rpn_class": _sum(by_class, drawn) / total, "rpn_box": _sum(by_box, positive) / total}


def region_losses(
    model: Detector, scan: Scan, truth: Truth, training: DetectorTraining, focal: float = 0.0
) -> tuple[Losses, Instances]:
    """Over a sample of the proposals and the true boxes. `focal` is γ of Lin et al. (2017)."""
    boxes = torch.cat([scan.proposals, truth.boxes], 1)
    real = torch.cat([scan.is_proposal, truth.labels != PADDING], 1)
    iou, match = best_overlap(boxes, truth.boxes)
    positive = iou >= REGION_IOU
    negative = real & ~positive & outside_crowds(boxes, truth.crowds)
    rows, drawn = _draw(positive, negative, match, truth, training.regions_sampled, training)
    boxes, match, positive = take(boxes, rows), take(match, rows), take(positive, rows) & drawn
    labels = torch.where(positive, take(truth.labels, match), model.classes)

    regions = model.regions(scan.features, boxes)
    by_class = -regions.logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
    if focal:
        by_class = by_class * (-torch.expm1(-by_class)).clamp(min=1e-12) ** focal
    offsets = encode(take(truth.boxes, match), boxes, model.settings.region_weights)
    by_box = formulas.gaussian_loss(offsets, _of_class(regions, labels)).sum(-1)
    total = drawn.sum().clamp(min=1)
    losses = {"roi_class": _sum(by_class, drawn) / total, "roi_box": _sum(by_box, positive) / total}
    labels = torch.where(drawn, labels, PADDING).flatten()
    return losses, Instances(regions.features.flatten(0, 1), labels, model.classes + 1)


def teacher_losses(
    model: Detector, scan: Scan, pseudo: Detections, training: DetectorTraining
) -> Losses:
    """The Probabilistic Teacher's unsupervised terms. Every detection teaches, by its certainty.

    As published, what matches no detection is ignored. With `target_background` it is background,
    and both stages are sampled as they are on labelled images. A detection that is more likely
    background then teaches nothing: on a new domain, many of those are objects.
    """
    targets = formulas.sharpen(pseudo.logits, training.class_temperature)
    class_weights = formulas.class_focal_weight(pseudo.logits, training.entropy_exponent)
    box_weights = formulas.box_focal_weight(pseudo.variances, training.entropy_exponent)
    likeliest = pseudo.logits.argmax(-1)
    is_object = likeliest < model.classes
    box_weights = box_weights * is_object[..., None]
    if training.target_background:
        class_weights = class_weights * is_object
    # As published, the regions' variances also serve the anchors, though their units differ.
    variances = training.box_temperature * pseudo.variances

    def divergence(
        match: Tensor, references: Tensor, weights: tuple[float, float], gaussians: Tensor
    ) -> Tensor:
        offsets = encode(take(pseudo.boxes, match), references, weights)
        kl = formulas.gaussian_divergence(offsets, take(variances, match), gaussians)
        return (take(box_weights, match) * kl).sum(-1)

    iou, match, is_best = scan.anchors.match(pseudo.boxes)
    low, high = training.anchor_iou
    counted = positive = (iou >= high) | is_best
    anchors, objectness, gaussians = scan.anchors.boxes, scan.objectness, scan.gaussians
    count = training.anchors_sampled
    if training.target_background:
        rows, counted = sample(positive, (iou < low) & ~positive, count, _most_positive(count))
        anchors, match, positive = anchors[rows], take(match, rows), take(positive, rows)
        objectness, gaussians = take(objectness, rows), take(gaussians, rows)
    objects = take(1 - targets[..., -1], match) * positive
    by_class = binary_cross_entropy_with_logits(objectness, objects, reduction="none")
    by_class = by_class * torch.where(positive, take(class_weights, match), 1)
    by_box = divergence(match, anchors, ANCHOR_WEIGHTS, gaussians)
    losses = {
        "rpn_class": _sum(by_class, counted) / (count * len(match)),
        "rpn_box": _sum(by_box, counted & positive) / (count * len(match)),
    }

    # These terms are means, so a random subset, where more proposals match, estimates them.
    iou, match = best_overlap(scan.proposals, pseudo.boxes)
    positive = iou >= REGION_IOU
    negative = scan.is_proposal & ~positive & training.target_background
    count = training.regions_sampled
    most = _most_positive(count) if training.target_background else count
    rows, drawn = sample(positive, negative, count, most)
    boxes, match, positive = take(scan.proposals, rows), take(match, rows), take(positive, rows)
    regions = model.regions(scan.features, boxes)
    surprise = -regions.logits.log_softmax(-1)
    by_class = take(class_weights, match) * (take(targets, match) * surprise).sum(-1)
    by_class = torch.where(positive, by_class, surprise[..., -1])
    labels = take(likeliest, match)
    by_box = divergence(match, boxes, model.settings.region_weights, _of_class(regions, labels))
    foreground = drawn & positive & (labels < model.classes)
    return losses | {
        "roi_class": _sum(by_class, drawn) / drawn.sum().clamp(min=1),
        "roi_box": _sum(by_box, foreground) / (4 * foreground.sum().clamp(min=1)),
    }


def _most_positive(count: int) -> int:
    return max(int(count * POSITIVE_SHARE), 1)


def _draw(
    positive: Tensor,
    negative: Tensor,
    match: Tensor,
    truth: Truth,
    count: int,
    training: DetectorTraining,
) -> tuple[Tensor, Tensor]:
    rivals: Tensor | int = 1
    if training.balanced_sampling:
        labels = truth.labels
        namesakes = (labels[:, :, None] == labels[:, None]).sum(-1)
        matched = torch.zeros_like(labels).scatter_add_(1, match, positive.long())
        rivals = take(matched * namesakes, match)
    return sample(positive, negative, count, _most_positive(count), rivals)


def _of_class(regions: Regions, labels: Tensor) -> Tensor:
    """Each region's box outputs for its label, [B, R, 8]. Background rows must be masked."""
    classes = regions.gaussians.shape[2]
    index = labels.clamp(max=classes - 1)[..., None, None].expand(-1, -1, 1, 8)
    return regions.gaussians.gather(2, index)[:, :, 0]


def _sum(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum()
