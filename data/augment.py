"""Photometric augmentation, on the image's own device.

The draws are made on the CPU from PyTorch's global generator, so nothing waits for a GPU.
"""

import math

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from fedsilo_core.hardware import to_device

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_GREY = _LUMA.expand(3, 3)
_CROSS_WITH_GREY = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


def uniform(low: float, high: float) -> float:
    return low + (high - low) * torch.rand(()).item()


def chance(probability: float) -> bool:
    return uniform(0, 1) < probability


def strong_colours(image: Tensor, strength: float, blur: float, solarise: float) -> Tensor:
    """Colour jitter, grey, blur and solarisation (Chen et al. 2022). float [3, H, W], 0 to 255.

    `strength` 1 is the published jitter and grey; `blur` and `solarise` are probabilities.
    Brightness, contrast, saturation, hue and grey are all affine maps of RGB, so they are
    applied as one.
    """
    matrix, towards_mean = torch.eye(3), 0.0
    if chance(0.8):
        brightness, contrast, saturation = (1 + strength * uniform(-0.4, 0.4) for _ in range(3))
        saturate = torch.lerp(_GREY, torch.eye(3), saturation)
        matrix = _hue_rotation(strength * uniform(-0.1, 0.1)) @ saturate * brightness * contrast
        towards_mean = brightness * (1 - contrast)
    if chance(0.2 * strength):
        matrix = _GREY @ matrix
    weights = to_device(torch.cat([matrix, _LUMA[None] * towards_mean]), image.device)
    offset = weights[3] @ image.mean((1, 2))
    image = torch.addmm(offset, weights[:3], image.flatten(1)).view(image.shape).clamp_(0, 255)
    if chance(blur):
        image = _blur(image, uniform(0.1, 2.0))
    if chance(solarise):
        image = torch.minimum(image, 255 - image)
    return image


def towards_colours_of(image: Tensor, other: Tensor, share: float) -> Tensor:
    """Move each channel's mean and deviation that far to `other`'s (Reinhard et al. 2001)."""
    (deviation, mean), (other_deviation, other_mean) = (
        torch.std_mean(pixels[:, ::4, ::4].float(), (1, 2), correction=0, keepdim=True)
        for pixels in (image, other)
    )
    gain = ((other_deviation + 1) / (deviation + 1)) ** share
    return torch.addcmul(mean.lerp(other_mean, share) - mean * gain, image, gain).clamp_(0, 255)


def hide_blocks(image: Tensor, share: float, side: int, fill: Tensor) -> Tensor:
    """Each square of a grid takes the colour `fill` [3, 1, 1] by chance (Hoyer et al. 2023)."""
    _, height, width = image.shape
    hidden = torch.rand(math.ceil(height / side), math.ceil(width / side)) < share
    hidden = hidden.repeat_interleave(side, 0).repeat_interleave(side, 1)[:height, :width]
    return torch.where(to_device(hidden, image.device), fill, image)


def resize(image: Tensor, scale: float) -> Tensor:
    """[3, H, W], with antialiasing."""
    size = [max(round(side * scale), 1) for side in image.shape[1:]]
    resized: Tensor = transforms.resize(image, size, antialias=True)
    return resized


def _hue_rotation(turns: float) -> Tensor:
    """Rodrigues' rotation about the grey axis."""
    cos, sin = math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns)
    return cos * torch.eye(3) + (1 - cos) / 3 + sin * _CROSS_WITH_GREY


def _blur(image: Tensor, deviation: float) -> Tensor:
    """A separable Gaussian, as weighted sums of shifted views."""
    radius = math.ceil(2.5 * deviation)
    taps = [math.exp(-0.5 * (offset / deviation) ** 2) for offset in range(-radius, radius + 1)]
    image = torch.nn.functional.pad(image, (radius,) * 4, mode="replicate")
    for axis in (1, 2):
        length = image.shape[axis] - 2 * radius
        blurred = image.narrow(axis, 0, length) * (taps[0] / sum(taps))
        for start, tap in enumerate(taps[1:], 1):
            blurred.add_(image.narrow(axis, start, length), alpha=tap / sum(taps))
        image = blurred
    return image
