"""Batched box geometry in float32. A box is x1, y1, x2, y2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

PADDING = -1
"""The label of a row that holds no box."""
_LARGEST_LOG_SCALE = math.log(1000 / 16)
_TINY = 1e-3  # keeps the logarithms and quotients of padding rows finite


class Truth(NamedTuple):
    boxes: Tensor  # [B, G, 4]; padding rows are zero
    labels: Tensor  # [B, G]
    crowds: Tensor | None = None  # [B, C, 4]: regions that are not background either


class Detections(NamedTuple):
    """Sorted by score, and padded."""

    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    scores: Tensor  # [B, G]
    logits: Tensor  # [B, G, K + 1]
    variances: Tensor  # [B, G, 4]


def take(values: Tensor, rows: Tensor) -> Tensor:
    """`values[b, rows[b]]` for each image b: [B, N, …] and [B, M] → [B, M, …]."""
    index = rows.view(*rows.shape, *[1] * (values.dim() - 2))
    return values.gather(1, index.expand(*rows.shape, *values.shape[2:]))


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    """The offsets t of Faster R-CNN; `weights` are for the centre and for the size."""
    (centre, size), (from_centre, from_size) = _centre_size(boxes), _centre_size(references)
    shift, scale = (centre - from_centre) / from_size, (size / from_size).log()
    return torch.cat([weights[0] * shift, weights[1] * scale], -1)


def decode(offsets: Tensor, references: Tensor, weights: tuple[float, float]) -> Tensor:
    centre, size = _centre_size(references)
    centre = centre + offsets[..., :2] / weights[0] * size
    half = size * (offsets[..., 2:] / weights[1]).clamp(max=_LARGEST_LOG_SCALE).exp() / 2
    return torch.cat([centre - half, centre + half], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """[B, N, 4] to images of width and height `sizes` [B, 2]."""
    return torch.minimum(boxes.clamp(min=0), sizes.repeat(1, 2)[:, None])


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def shared_length(low: Tensor, high: Tensor, other_low: Tensor, other_high: Tensor) -> Tensor:
    return (torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0)


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """[B, N, 4] and [B, G, 4] → [B, N, G]."""
    a, b = a[:, :, None], b[:, None]
    width = shared_length(a[..., 0], a[..., 2], b[..., 0], b[..., 2])
    return width * shared_length(a[..., 1], a[..., 3], b[..., 1], b[..., 3])


def best_overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """For each box of `a`, its highest IoU with a box of `b` and that box's row: [B, N] each."""
    shared = intersection(a, b)
    iou, row = (shared / (area(a)[..., None] + area(b)[:, None] - shared).clamp(min=_TINY)).max(-1)
    return iou, row


def outside_crowds(boxes: Tensor, crowds: Tensor | None) -> Tensor | bool:
    """[B, N]: whether less than half of a box lies in any crowd."""
    return crowds is None or intersection(boxes, crowds).amax(-1) < area(boxes) / 2


def sample(
    positive: Tensor, negative: Tensor, count: int, most_positive: int, rivals: Tensor | int = 1
) -> tuple[Tensor, Tensor]:
    """Draw `count` rows an image without replacement: positives first, then negatives.

    Masks [B, N] → the rows [B, count], and which of them are real draws. A positive's
    chance is in inverse proportion to its `rivals` (Efraimidis and Spirakis 2006).
    """
    luck = torch.rand(positive.shape, device=positive.device)
    rank = torch.where(negative, luck, -1)
    keys = torch.where(positive, luck.clamp(min=1e-30).log() * rivals, -math.inf)
    chosen = keys.topk(min(most_positive, luck.shape[1])).indices
    rank.scatter_(1, chosen, torch.where(positive.gather(1, chosen), 2, rank.gather(1, chosen)))
    rank, rows = rank.topk(min(count, luck.shape[1]))
    return rows, rank >= 0


def suppress(
    boxes: Tensor, scores: Tensor, alive: Tensor, iou: float, limit: int, classes: int = 1
) -> tuple[Tensor, Tensor]:
    """NMS within each image and class; row n has class n mod `classes`.

    Gives the best `limit` surviving rows [B, limit], and which of them are real. This waits for
    the device, because the operator's result has no fixed size.
    """
    image, row = (alive & (boxes[..., 2:] > boxes[..., :2]).all(-1)).nonzero(as_tuple=True)
    scores_alive = scores[image, row]
    kept = batched_nms(boxes[image, row], scores_alive, image * classes + row % classes, iou)
    surviving = torch.full_like(scores, -math.inf)
    surviving[image[kept], row[kept]] = scores_alive[kept]
    best, rows = surviving.topk(min(limit, scores.shape[1]))
    return rows, best > -math.inf


def _centre_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes[..., :2], boxes[..., 2:]
    return (low + high) / 2, (high - low).clamp(min=_TINY)
