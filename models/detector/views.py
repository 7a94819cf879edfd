"""Weak and strong views of images, and their boxes, padded into batches on the device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data.augment import chance, hide_blocks, resize, strong_colours, towards_colours_of, uniform
from data.boxes.index import BoxSample
from fedsilo_core.hardware import to_device
from models.detector.boxes import PADDING, Truth, area, clip
from models.detector.network import Canvas, Detector
from models.detector.settings import DetectorTraining
from models.task import device_of

_BLOCK = 16  # pixels; smaller than most objects, so that some of each is left
_LEAST_SEEN = 0.35  # of an object that a frame cuts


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


def strong(view: View, strength: float, training: DetectorTraining) -> View:
    with torch.autocast(view.pixels.device.type, enabled=False):
        pixels = strong_colours(view.pixels, strength, training.blur, training.solarise)
    return view._replace(pixels=pixels)


def restyled(view: View, style: Tensor, probability: float) -> View:
    if not chance(probability):
        return view
    style = to_device(style, view.pixels.device)
    return view._replace(pixels=towards_colours_of(view.pixels, style, math.sqrt(uniform(0, 1))))


def masked(model: Detector, view: View, share: float) -> View:
    if not share:
        return view
    return view._replace(pixels=hide_blocks(view.pixels, share, _BLOCK, model.backbone.mean[0]))


def zoomed(
    view: View, factors: tuple[float, float], window: tuple[int, int], objects: np.ndarray
) -> View:
    """Scale by a factor between `factors`, in a frame of the view's own size or at most `window`.

    What is smaller than the frame is centred in it. What is larger is cut around one of
    `objects`, [G, 4] in the source's coordinates, so that few views are empty.
    """
    factor, size = uniform(*factors), np.array(view.size)
    frame = np.where(window, np.minimum(window, size), size)
    part = np.minimum(size, np.floor(frame / factor).astype(int).clip(min=1))
    corner = np.zeros(2, int)
    if (part < size).any():
        luck = torch.rand(3).numpy()
        corner = luck[:2] * (size - part)
        if len(objects):
            centre = objects[int(luck[2] * len(objects))].reshape(2, 2).mean(0)
            corner = centre * view.scale + view.shift - part * (0.2 + 0.6 * luck[:2])
        corner = corner.clip(0, size - part).astype(int)
    (left, top), (right, bottom) = corner, corner + part
    pixels = resize(view.pixels[:, top:bottom, left:right], factor)
    framed = View(pixels, tuple(frame.tolist()))
    stretch = np.divide(pixels.shape[:0:-1], part)
    shift = stretch * (view.shift - corner) + framed.margin
    return framed._replace(scale=tuple(stretch * view.scale), shift=tuple(shift))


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


def follow(boxes: Tensor, views: Sequence[View], least_seen: float = _LEAST_SEEN) -> Tensor:
    """Carry [B, G, 4] boxes into their views' frames.

    Padding rows stay zero, and so becomes a box of which less than `least_seen` is left.
    """
    maps = torch.tensor([[v.scale, v.shift, v.size] for v in views], dtype=torch.float32)
    scale, shift, size = to_device(maps, boxes.device)[:, None, None].unbind(-2)
    corners = boxes.unflatten(-1, (2, 2)) * scale + shift
    moved = torch.cat([corners.amin(2), corners.amax(2)], -1)
    seen = clip(moved, size.flatten(1))
    return seen * (area(seen) > least_seen * area(moved))[..., None]


def boxes_in(sample: BoxSample, image: Tensor, *, crowd: bool = False) -> np.ndarray:
    """From the file's pixels into those of the resized `image`."""
    scale = np.divide(image.shape[:0:-1], (sample.width, sample.height))
    return (sample.boxes[sample.crowd == crowd] * np.tile(scale, 2)).astype(np.float32)


def truth_of(samples: Sequence[BoxSample], images: Sequence[Tensor], views: list[View]) -> Truth:
    """The samples' boxes in the views of their images."""
    device = views[0].pixels.device

    def padded(rows: list[np.ndarray], value: int) -> Tensor:
        # One row at least, so that images without boxes need no special case.
        spare = np.full((1, *rows[0].shape[1:]), value, rows[0].dtype)
        tensors = [torch.from_numpy(row) for row in [*rows, spare]]
        return to_device(pad_sequence(tensors, True, value)[:-1], device)

    def boxes(crowd: bool) -> Tensor:
        rows = [boxes_in(*pair, crowd=crowd) for pair in zip(samples, images, strict=True)]
        return follow(padded(rows, 0), views, 0 if crowd else _LEAST_SEEN)

    objects = boxes(crowd=False)
    labels = padded([s.labels[~s.crowd] for s in samples], PADDING)
    crowds = boxes(crowd=True) if any(s.crowd.any() for s in samples) else None
    return Truth(objects, torch.where(objects.any(-1), labels, PADDING), crowds)
