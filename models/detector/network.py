"""Gaussian Faster R-CNN: each box coordinate has a mean μ and a variance v = σ(s)."""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.backbones import Backbone
from models.detector.anchors import AnchorGrid, Anchors
from models.detector.boxes import PADDING, Detections, clip, decode, suppress, take
from models.detector.roi_align import BINS, roi_align
from models.detector.settings import DetectorSettings

ANCHOR_WEIGHTS = (1.0, 1.0)
PROPOSAL_NMS_IOU = 0.7
_BACKGROUND_LOGIT = 2.5  # about the share of background in a sample


class Canvas(NamedTuple):
    pixels: Tensor  # [B, 3, H, W], 0 to 255, padded at the right and bottom
    sizes: Tensor  # [B, 2]: each image's own width and height


class Scan(NamedTuple):
    """The first stage's view of a batch."""

    features: Tensor  # [B, C, H, W]: the finest map
    sizes: Tensor
    anchors: AnchorGrid
    objectness: Tensor  # [B, N] logits
    gaussians: Tensor  # [B, N, 8]: four μ, then four s
    proposals: Tensor  # [B, P, 4]; padding rows are zero
    is_proposal: Tensor  # [B, P]


class Regions(NamedTuple):
    features: Tensor  # [B, R, D]
    logits: Tensor  # [B, R, K + 1]
    gaussians: Tensor  # [B, R, K, 8]


class Pyramid(nn.Module):
    """Top-down sums of the backbone's maps (Lin et al. 2017), smoothed where regions are read."""

    def __init__(self, channels: list[int], width: int, quick: bool) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(count, width, 1),
                nn.GroupNorm(math.gcd(width, 8), width) if quick else nn.Identity(),
            )
            for count in channels
        )
        self.smooth = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = [lateral(features) for lateral, features in zip(self.lateral, maps, strict=True)]
        for level in reversed(range(len(maps) - 1)):
            coarser = functional.interpolate(maps[level + 1], maps[level].shape[2:])
            maps[level] = maps[level] + coarser.to(maps[level].dtype)
        return [self.smooth(maps[0]), *maps[1:]]


class ProposalHead(nn.Module):
    def __init__(self, channels: int, anchors: int, quick: bool) -> None:
        super().__init__()
        self.hidden = _normal(nn.Conv2d(channels, channels, 3, padding=1), 0.01)
        self.objectness = _normal(nn.Conv2d(channels, anchors, 1), 0.01)
        self.gaussians = _normal(nn.Conv2d(channels, anchors * 8, 1), 0.01)
        if quick:
            nn.init.kaiming_uniform_(self.hidden.weight, a=1)
            nn.init.constant_(cast(Tensor, self.objectness.bias), -_BACKGROUND_LOGIT)

    def forward(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        hidden = [self.hidden(features).relu_() for features in maps]
        objectness, gaussians = (
            torch.cat([layer(level).permute(0, 2, 3, 1).flatten(1) for level in hidden], 1).float()
            for layer in (self.objectness, self.gaussians)
        )
        return objectness, gaussians.unflatten(1, (-1, 8))


class RegionHead(nn.Module):
    def __init__(self, channels: int, width: int, classes: int, quick: bool) -> None:
        super().__init__()
        self.first = nn.Linear(channels * BINS**2, width)
        self.norm = nn.LayerNorm(width, elementwise_affine=False) if quick else nn.Identity()
        self.second = nn.Linear(width, width)
        for layer in (self.first, self.second):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)
        self.logits = _normal(nn.Linear(width, classes + 1), 0.01)
        self.gaussians = _normal(nn.Linear(width, classes * 8), 0.001)
        if quick:
            nn.init.constant_(cast(Tensor, self.logits.bias)[-1:], _BACKGROUND_LOGIT)

    def forward(self, pooled: Tensor) -> Regions:
        hidden = self.second(self.norm(self.first(pooled.flatten(2))).relu()).relu()
        gaussians = self.gaussians(hidden).float().unflatten(-1, (-1, 8))
        return Regions(hidden, self.logits(hidden).float(), gaussians)


class Detector(nn.Module):
    def __init__(self, settings: DetectorSettings, classes: int, *, initial: bool = False) -> None:
        super().__init__()
        self.settings = settings
        self.classes = classes
        self.backbone = Backbone(
            settings.backbone,
            settings.strides,
            pretrained=initial and settings.pretrained,
            weights=settings.weights if initial else None,
            frozen_stride=settings.frozen_stride,
            live_statistics=settings.live_statistics,
        )
        width, quick = settings.pyramid_width, settings.quick_heads
        self.pyramid = Pyramid(self.backbone.channels, width, quick) if width else nn.Identity()
        channels = width or self.backbone.channels[0]
        self.anchors = Anchors(settings)
        self.proposal_head = ProposalHead(channels, self.anchors.per_cell, quick)
        self.region_head = RegionHead(channels, settings.head_width, classes, quick)
        self.to(memory_format=torch.channels_last)

    def maps(self, canvas: Canvas) -> list[Tensor]:
        maps: list[Tensor] = self.pyramid(self.backbone(canvas.pixels))
        return maps

    def pool(self, features: Tensor, sizes: Tensor) -> Tensor:
        """The mean of the finest map over each image, without its padding: [B, C]."""
        whole = functional.pad(sizes, (2, 0))[:, None]
        return roi_align(features, whole, self.settings.strides[0]).float().mean((1, 2, 3))

    def scan(self, canvas: Canvas, *, training: bool) -> Scan:
        """`training` chooses the numbers of proposals."""
        maps = self.maps(canvas)
        anchors = self.anchors(maps)
        objectness, gaussians = self.proposal_head(maps)
        use = 0 if training else 1
        with torch.no_grad():
            count = min(self.settings.candidates[use], objectness.shape[1])
            scores, rows = objectness.topk(count)
            boxes = decode(take(gaussians, rows)[..., :4], anchors.boxes[rows], ANCHOR_WEIGHTS)
            boxes = clip(boxes, canvas.sizes)
            limit = self.settings.proposals[use]
            rows, real = suppress(boxes, scores, scores.isfinite(), PROPOSAL_NMS_IOU, limit)
            proposals = torch.where(real[..., None], take(boxes, rows), 0)
        return Scan(maps[0], canvas.sizes, anchors, objectness, gaussians, proposals, real)

    def regions(self, features: Tensor, boxes: Tensor) -> Regions:
        regions: Regions = self.region_head(roi_align(features, boxes, self.settings.strides[0]))
        return regions

    @torch.no_grad()
    def detect(self, canvas: Canvas, *, training: bool = False) -> Detections:
        """The threshold is on the probability p; ranking is by p·(1 − mean v)."""
        scan = self.scan(canvas, training=training)
        regions = self.regions(scan.features, scan.proposals)
        probability = regions.logits.softmax(-1)[..., :-1]
        alive = (probability > self.settings.min_probability) & scan.is_proposal[..., None]
        offsets, weights = regions.gaussians[..., :4], self.settings.region_weights
        boxes = decode(offsets, scan.proposals[:, :, None], weights)
        boxes = clip(boxes.flatten(1, 2), canvas.sizes)
        variances = regions.gaussians[..., 4:].sigmoid().flatten(1, 2)
        scores = probability.flatten(1) * (1 - variances.mean(-1))
        iou, limit = self.settings.nms_iou[0 if training else 1], self.settings.detections
        rows, real = suppress(boxes, scores, alive.flatten(1), iou, limit, self.classes)
        return Detections(
            boxes=torch.where(real[..., None], take(boxes, rows), 0),
            labels=torch.where(real, rows % self.classes, PADDING),
            scores=take(scores, rows),
            logits=take(regions.logits, rows // self.classes),
            variances=take(variances, rows),
        )


def _normal(layer: nn.Conv2d | nn.Linear, deviation: float) -> nn.Conv2d | nn.Linear:
    nn.init.normal_(layer.weight, std=deviation)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
