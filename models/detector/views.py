"""Weak and strong views of images, and their boxes, padded into batches on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data.augment import chance, resize, strong_colours, uniform
from data.boxes.index import BoxSample
from fedsilo_core.hardware import to_device
from models.detector.boxes import PADDING, Truth
from models.detector.network import Canvas, Detector
from models.task import device_of


class View(NamedTuple):
    """An image on the device, and the map x′ = scale·x + shift from its source's coordinates."""

    pixels: Tensor  # float [3, H, W]
    size: tuple[int, int]  # width and height, which exceed the pixels' after zooming out
    scale: tuple[float, float] = (1.0, 1.0)
    shift: tuple[float, float] = (0.0, 0.0)

    @property
    def margin(self) -> tuple[int, int]:
        height, width = self.pixels.shape[1:]
        return (self.size[0] - width) // 2, (self.size[1] - height) // 2


def plain(model: Detector, image: Tensor) -> View:
    pixels = to_device(image, device_of(model)).float().contiguous()
    return View(pixels, (image.shape[2], image.shape[1]))


def weak(model: Detector, image: Tensor) -> View:
    view = plain(model, image)
    if chance(0.5):
        return View(view.pixels.flip(2), view.size, (-1.0, 1.0), (view.size[0], 0.0))
    return view


def strong(view: View, solarise: float) -> View:
    with torch.autocast(view.pixels.device.type, enabled=False):
        return view._replace(pixels=strong_colours(view.pixels, solarise))


def zoom_out(view: View, smallest: float) -> View:
    """Shrink by a factor between `smallest` and 1, about the centre of the same canvas."""
    if smallest == 1:
        return view
    zoomed = view._replace(pixels=resize(view.pixels, uniform(smallest, 1)))
    factor = np.divide(zoomed.pixels.shape[:0:-1], view.size)
    shift = factor * view.shift + zoomed.margin
    return zoomed._replace(scale=tuple(factor * view.scale), shift=tuple(shift))


def paint(model: Detector, views: Sequence[View]) -> Canvas:
    """Pad with the mean pixel, to whole cells of the coarsest map."""
    cell = model.settings.strides[-1]
    width, height = (math.ceil(max(v.size[i] for v in views) / cell) * cell for i in (0, 1))
    pixels = model.backbone.mean.repeat(len(views), 1, height, width)
    for target, view in zip(pixels, views, strict=True):
        (x, y), (_, rows, columns) = view.margin, view.pixels.shape
        target[:, y : y + rows, x : x + columns] = view.pixels
    sizes = torch.tensor([view.size for view in views], dtype=torch.float32)
    return Canvas(pixels, to_device(sizes, pixels.device))


def follow(boxes: Tensor, views: Sequence[View]) -> Tensor:
    """Carry [B, G, 4] boxes into their views. Padding rows stay zero."""
    maps = torch.tensor([[view.scale, view.shift] for view in views], dtype=torch.float32)
    scale, shift = to_device(maps, boxes.device)[:, None, None].unbind(-2)
    corners = boxes.unflatten(-1, (2, 2)) * scale + shift
    moved = torch.cat([corners.amin(2), corners.amax(2)], -1)
    return moved * boxes.any(-1, keepdim=True)


def truth_of(samples: Sequence[BoxSample], views: Sequence[View]) -> Truth:
    """The samples' boxes, from the files' pixels into the views."""
    device = views[0].pixels.device

    def padded(rows: list[np.ndarray], value: int) -> Tensor:
        # One row at least, so that images without boxes need no special case.
        spare = np.full((1, *rows[0].shape[1:]), value, rows[0].dtype)
        tensors = [torch.from_numpy(row) for row in [*rows, spare]]
        return to_device(pad_sequence(tensors, True, value)[:-1], device)

    def boxes(crowd: bool) -> Tensor:
        rows = [
            s.boxes[s.crowd == crowd] * np.tile(np.divide(view.size, (s.width, s.height)), 2)
            for s, view in zip(samples, views, strict=True)
        ]
        return follow(padded([row.astype(np.float32) for row in rows], 0), views)

    labels = padded([s.labels[~s.crowd] for s in samples], PADDING)
    has_crowds = any(s.crowd.any() for s in samples)
    return Truth(boxes(crowd=False), labels, boxes(crowd=True) if has_crowds else None)
