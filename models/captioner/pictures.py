"""Radiographs on their way into the model, and out of it with a report. None is ever mirrored."""

import textwrap
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

from fedsilo_core.hardware import to_device

# The largest changes, at strength 1.
_SHIFT, _ZOOM, _TURN = 0.08, 0.12, 0.1  # share of the side; log factor; radians
_GAMMA, _CONTRAST, _BRIGHTNESS = 0.4, 0.3, 0.1  # log factor; log factor; share of white
_PAGE_WIDTH, _LINE_LENGTH = 640, 64


def square(image: Tensor, size: int) -> Tensor:
    """The whole image, since a crop could cut off a finding that the report names."""
    return transforms.resize(image, [size, size], antialias=True).contiguous()


def augment(pixels: Tensor, strength: float) -> Tensor:
    """Slightly different framing and tone for each of `pixels`, [B, 3, S, S] in [0, 255]."""
    if not strength:
        return pixels
    draws = to_device(strength * (2 * torch.rand(7, len(pixels)) - 1), pixels.device)
    across, down, zoom, turn = draws[:4]
    cos, sin = ((_ZOOM * zoom).exp() * part(_TURN * turn) for part in (torch.cos, torch.sin))
    frames = torch.stack([cos, -sin, 2 * _SHIFT * across, sin, cos, 2 * _SHIFT * down], dim=1)
    with torch.autocast(pixels.device.type, enabled=False):  # bfloat16 cannot address a pixel
        grid = F.affine_grid(frames.view(-1, 2, 3), list(pixels.shape), align_corners=False)
        pixels = F.grid_sample(pixels / 255, grid, padding_mode="border", align_corners=False)
    gamma, contrast, brightness = draws[4:, :, None, None, None]
    pixels = (pixels ** (_GAMMA * gamma).exp() - 0.5) * (_CONTRAST * contrast).exp()
    return 255 * (pixels + 0.5 + _BRIGHTNESS * brightness).clamp(0, 1)


def with_report(image: Tensor, report: str) -> Image.Image:
    """The image, enlarged if it is small, above its report."""
    picture = transforms.to_pil_image(image)
    width = max(picture.width, _PAGE_WIDTH)
    picture = picture.resize((width, round(picture.height * width / picture.width)))
    margin = width // 36
    style: dict[str, Any] = {"font": ImageFont.load_default(margin), "spacing": margin // 3}
    text = textwrap.fill(report, _LINE_LENGTH)
    *_, bottom = ImageDraw.Draw(picture).multiline_textbbox((0, 0), text, **style)
    page = Image.new("RGB", (width, picture.height + round(bottom) + 2 * margin), "white")
    page.paste(picture)
    ImageDraw.Draw(page).multiline_text((margin, picture.height + margin), text, "black", **style)
    return page
