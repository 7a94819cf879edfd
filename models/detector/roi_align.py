"""RoIAlign (He et al. 2017), equal to torchvision's with `aligned=True` and adaptive sampling.

Bilinear sampling is separable: a cell's share in a bin is its row's times its column's. A GPU
applies the shares as two dense products, whose shapes are fixed and whose gradient is
reproducible. A CPU sums only the few cells that a bin touches. Both run in bfloat16.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

BINS = 7
_REGIONS_A_PRODUCT = 512  # an image's; a teacher's thousands at once would set the peak of memory


def roi_align(features: Tensor, boxes: Tensor, stride: int) -> Tensor:
    """A map [B, C, H, W] and boxes [B, R, 4] within the image → [B, R, 7, 7, C]."""
    cells = boxes / stride - 0.5
    across = _bin_weights(cells[..., 0], cells[..., 2], features.shape[3])
    down = _bin_weights(cells[..., 1], cells[..., 3], features.shape[2])
    apply = sparse_sums if features.device.type == "cpu" else dense_products
    return apply(features, down, across)


def dense_products(features: Tensor, down: Tensor, across: Tensor) -> Tensor:
    if down.shape[1] > _REGIONS_A_PRODUCT:
        parts = zip(*(w.split(_REGIONS_A_PRODUCT, 1) for w in (down, across)), strict=True)
        return torch.cat([dense_products(features, *part) for part in parts], 1)
    batch, channels, height, _ = features.shape
    # The width goes first: it is usually the longer side, which leaves the smaller intermediate.
    columns = across.to(features.dtype).flatten(1, 2) @ features.permute(0, 3, 1, 2).flatten(2)
    columns = columns.view(batch, -1, BINS * channels, height)
    return (down.to(features.dtype) @ columns.mT).unflatten(-1, (BINS, channels))


def sparse_sums(features: Tensor, down: Tensor, across: Tensor) -> Tensor:
    batch, channels, height, width = features.shape
    regions = down.shape[1]
    y_bin, y, y_share, heights = _entries(down)
    _, x, x_share, widths = _entries(across)
    y_bins = torch.arange(len(heights)).repeat_interleave(BINS)
    x_bins = torch.arange(len(widths)).view(-1, BINS).repeat(1, BINS).flatten()
    # A bin is a few runs of cells, one in each of its rows.
    bin_of_run, y_entry = _members(heights, y_bins)
    run, x_entry = _members(widths, x_bins.index_select(0, bin_of_run))
    row_start = (y_bin // (regions * BINS) * height + y) * width
    cells = row_start[y_entry].index_select(0, run) + x.index_select(0, x_entry)
    shares = y_share[y_entry].index_select(0, run) * x_share.index_select(0, x_entry)
    table = features.permute(0, 2, 3, 1).reshape(-1, channels)
    counts = heights[y_bins] * widths[x_bins]
    pooled: Tensor = _WeightedSums.apply(table, cells, shares.to(table.dtype), counts)
    return pooled.view(batch, regions, BINS, BINS, channels)


class _WeightedSums(torch.autograd.Function):
    """Sum n is of the next `counts[n]` of `table[rows] * shares`.

    The gradient is such a sum too, which is faster than PyTorch's and accumulates in float32.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, shares: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(rows, shares, counts)
        ctx.length = len(table)
        starts = counts.cumsum(0) - counts
        table = table.detach().contiguous()
        return functional.embedding_bag(rows, table, starts, mode="sum", per_sample_weights=shares)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        rows, shares, counts = ctx.saved_tensors
        order = rows.int().argsort(stable=True)
        sums = torch.repeat_interleave(counts).index_select(0, order)
        uses = rows.bincount(minlength=ctx.length)
        return _WeightedSums.apply(gradient, sums, shares[order], uses), None, None, None


def _entries(weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bin, cell and value of each share above zero, and each bin's number of them."""
    weights = weights.flatten(0, 2)
    bins, cells = weights.nonzero(as_tuple=True)
    return bins, cells, weights[bins, cells], bins.bincount(minlength=len(weights))


def _members(sizes: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Items lie in groups of `sizes`. Lists those of `groups`: their place in it, and the items."""
    counts = sizes.index_select(0, groups)
    places = torch.repeat_interleave(counts)
    shift = sizes.cumsum(0).index_select(0, groups) - counts.cumsum(0)
    return places, torch.arange(len(places)) + shift.index_select(0, places)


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
