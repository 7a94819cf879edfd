"""The arithmetic of changes to images [..., 3, H, W], whose pixels run from 0 to 255."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

WHITE = 255


def rms(change: Tensor) -> Tensor:
    """The root mean square over each image, [..., 1, 1, 1]."""
    return change.float().square().mean((-3, -2, -1), keepdim=True).sqrt()


def unit(direction: Tensor) -> Tensor:
    """Scaled to an rms of 1. A direction of zeros stays so."""
    peak = direction.abs().amax((-3, -2, -1), keepdim=True)
    direction = direction / peak.clamp(min=1e-30)  # tiny gradients would vanish when squared
    return direction / rms(direction).clamp(min=1e-30)


def is_grey(image: Tensor) -> bool:
    return bool((image == image[..., :1, :, :]).all())


def without_colour(change: Tensor) -> Tensor:
    """For a grey image, which no change may tint."""
    return change.mean(-3, keepdim=True).expand_as(change)


def extent(box: Sequence[float] | None) -> float:
    """The side of a square as large as a claim's box, as a share of the image's."""
    x1, y1, x2, y2 = box or (0, 0, 1, 1)
    return math.sqrt((x2 - x1) * (y2 - y1))


def blur(values: Tensor, sigma: float) -> Tensor:
    """A Gaussian over the last two axes, of any width, that does not darken the borders."""

    def weights(length: int) -> Tensor:
        places = torch.arange(length, device=values.device)
        gaps = (places[:, None] - places) / sigma
        return (-gaps.square() / 2).masked_fill(gaps.abs() > 4, -torch.inf).softmax(1)

    with torch.autocast(values.device.type, enabled=False):
        return weights(values.shape[-2]) @ values.float() @ weights(values.shape[-1]).T


def stretch(values: Tensor, size: Sequence[int]) -> Tensor:
    """Resize the last two axes."""
    planes = values.reshape(1, -1, *values.shape[-2:])
    planes = F.interpolate(planes, list(size), mode="bilinear", antialias=True)
    return planes.view(*values.shape[:-2], *size)


def slopes(score: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Gradients in float32. The graph is kept, and the weights' own gradients stay as they are."""
    with torch.autocast(score.device.type, enabled=False):
        found = torch.autograd.grad(score, inputs, retain_graph=True, materialize_grads=True)
    return [slope.float() for slope in found]
