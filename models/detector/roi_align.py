"""RoIAlign (He et al. 2017) as two matrix products.

It equals torchvision's operator with `aligned=True` and adaptive sampling. Bilinear sampling is
separable, and on one small map the products are much faster, run in bfloat16, and have a
reproducible gradient on a GPU.
"""

import math

import torch
from torch import Tensor

BINS = 7


def roi_align(features: Tensor, boxes: Tensor, stride: int) -> Tensor:
    """A map [B, C, H, W] and boxes [B, R, 4] within the image → [B, R, 7, 7, C]."""
    batch, channels, height, width = features.shape
    cells = boxes / stride - 0.5
    across = _bin_weights(cells[..., 0], cells[..., 2], width).to(features.dtype)
    down = _bin_weights(cells[..., 1], cells[..., 3], height).to(features.dtype)
    # The width goes first: it is usually the longer side, which leaves the smaller intermediate.
    columns = across.flatten(1, 2) @ features.permute(0, 3, 1, 2).flatten(2)
    columns = columns.view(batch, -1, BINS * channels, height)
    return (down @ columns.mT).unflatten(-1, (BINS, channels))


def _bin_weights(low: Tensor, high: Tensor, length: int) -> Tensor:
    """[B, R] edges → [B, R, 7, length]: each cell's share in the mean of each bin's samples."""
    size = ((high - low) / BINS)[..., None, None]
    count = size.ceil().clamp(min=1)
    bins = torch.arange(BINS, device=low.device)[:, None]
    samples = torch.arange(math.ceil(length / BINS) + 1, device=low.device)
    position = low[..., None, None] + (bins + (samples + 0.5) / count) * size
    position = position.clamp(0, length - 1)
    share = (samples < count) / count
    before = position.floor()
    after_share = (position - before) * share
    weights = position.new_zeros(*position.shape[:-1], length + 1)
    weights.scatter_add_(-1, before.long(), share - after_share)
    weights.scatter_add_(-1, before.long() + 1, after_share)
    return weights[..., :length]
