"""Anchors on the grid of each feature map, and their matching to boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.detector.boxes import area, shared_length
from models.detector.settings import DetectorSettings

_TIE = 1 - 1e-5  # overlaps this close to the best differ by rounding only


class Level(NamedTuple):
    x: Tensor  # [W] centres
    y: Tensor  # [H]
    sizes: Tensor  # [A, 2] width and height


class Matches(NamedTuple):
    """[B, N] each."""

    iou: Tensor  # the highest with any box
    row: Tensor  # of that box
    is_best: Tensor  # whether no anchor fits some box better


@dataclass(frozen=True)
class AnchorGrid:
    levels: list[Level]
    boxes: Tensor
    """[N, 4], by level, row, column and shape; with a gradient where anchors adapt."""

    @torch.no_grad()
    def match(self, boxes: Tensor) -> Matches:
        """Against [B, G, 4].

        On a grid, an intersection is a column's share times a row's. So is r = I/(area + area),
        which rises with IoU = r/(1 − r): one outer product gives all anchors' overlaps.
        """
        factors = [_overlap_factors(level, boxes) for level in self.levels]
        peaks = [(x.amax(1, keepdim=True), y.amax(1, keepdim=True)) for x, y in factors]
        best = torch.stack([(x * y).amax(2, keepdim=True) for x, y in peaks]).amax(0)
        ratios, rows, is_best = [], [], []
        for (x, y), (x_peak, y_peak) in zip(factors, peaks, strict=True):
            ratio, row = (y[:, :, None] * x[:, None]).max(-1)
            best_shape = (x_peak * y_peak >= best * _TIE) & (best > 0)
            best_x, best_y = (x >= x_peak * _TIE) & best_shape, y >= y_peak * _TIE
            votes = torch.einsum("bhag,bwag->bhwa", best_y.float(), best_x.float())
            ratios.append(ratio.flatten(1))
            rows.append(row.flatten(1))
            is_best.append(votes.flatten(1) > 0)
        ratio = torch.cat(ratios, 1)
        return Matches(ratio / (1 - ratio), torch.cat(rows, 1), torch.cat(is_best, 1))


class Anchors(nn.Module):
    """Shapes are kept as logarithms, so that adapting them is a matter of scale."""

    log_sizes: Tensor

    def __init__(self, settings: DetectorSettings) -> None:
        super().__init__()
        self.strides = settings.strides
        sides = torch.tensor(settings.anchor_sizes).log()[:, :, None, None]
        stretch = torch.tensor(settings.anchor_ratios).log()[:, None] * torch.tensor([-0.5, 0.5])
        log_sizes = (sides + stretch).flatten(1, 2)  # [levels, A, 2]
        self.per_cell = log_sizes.shape[1]
        if settings.adapt_anchors:
            self.log_sizes = nn.Parameter(log_sizes)
        else:
            self.register_buffer("log_sizes", log_sizes)

    def forward(self, maps: Sequence[Tensor]) -> AnchorGrid:
        levels, boxes = [], []
        for features, stride, sizes in zip(maps, self.strides, self.log_sizes.exp(), strict=True):
            y, x = (stride * torch.arange(n, device=sizes.device) for n in features.shape[2:])
            centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)[:, :, None]
            levels.append(Level(x, y, sizes))
            boxes.append(torch.cat([centres - sizes / 2, centres + sizes / 2], -1).flatten(0, 2))
        return AnchorGrid(levels, torch.cat(boxes))


def _overlap_factors(level: Level, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[B, W, A, G] and [B, H, A, G], whose product is the intersection over the summed areas."""
    boxes = boxes[:, None, None]
    lengths = []
    for axis, centres in enumerate((level.x, level.y)):
        centre, half = centres[:, None, None], level.sizes[:, axis, None] / 2
        low, high = boxes[..., axis], boxes[..., axis + 2]
        lengths.append(shared_length(centre - half, centre + half, low, high))
    return lengths[0] / (level.sizes.prod(1)[:, None] + area(boxes)), lengths[1]
