"""Maps and changes as pictures."""

import base64
import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from models.explain.changes import is_grey, stretch

# From weak to strong, ever lighter and more opaque, so that it reads without colour vision too.
HEAT_COLOURS = ((110, 40, 200, 0), (200, 30, 140, 120), (255, 110, 20, 175), (255, 240, 60, 205))
_BOX_COLOUR = "#00d5ff"
_MID_GREY = 128
_LARGEST_PREVIEW = (1000, 1000)


def picture(image: Tensor) -> Image.Image:
    return Image.fromarray((image[0] if is_grey(image) else image.permute(1, 2, 0)).numpy())


def heat_layer(heat: Tensor) -> Image.Image:
    """[H, W] from 0 to 1 → a see-through layer."""
    stops = np.linspace(0, 1, len(HEAT_COLOURS))
    channels = [np.interp(heat.numpy(), stops, values) for values in np.transpose(HEAT_COLOURS)]
    return Image.fromarray(np.stack(channels, -1).astype(np.uint8))


def overlay(image: Tensor, layer: Image.Image, box: list[float] | None) -> Image.Image:
    """At the image's own size. The image turns grey, so that no stain passes for the map."""
    result = picture(image).convert("L").convert("RGB")
    layer = layer.resize(result.size, Image.Resampling.BILINEAR)
    result.paste(layer, mask=layer)
    if box:
        corners = [share * side for share, side in zip(box, result.size * 2, strict=True)]
        ImageDraw.Draw(result).rectangle(corners, None, _BOX_COLOUR, max(result.size) // 400 + 1)
    return result


def smooth_grid(weights: Tensor) -> Tensor:
    return stretch(weights, [8 * cells for cells in weights.shape])


class Difference(NamedTuple):
    picture: Image.Image
    """The change around mid-grey, amplified by `gain`."""
    gain: int
    largest: int


def difference(image: Tensor, altered: Tensor) -> Difference:
    change = altered.to(torch.int16) - image
    largest = int(change.abs().max())
    gain = max((_MID_GREY - 1) // max(largest, 1), 1)
    return Difference(picture((_MID_GREY + gain * change).clamp(0, 255).byte()), gain, largest)


def embedded(image: Image.Image, *, exact: bool = False) -> str:
    """A data URL. Unless `exact`, a large image becomes a preview, or pages would be huge."""
    file, kind = io.BytesIO(), "png"
    if not exact and image.width * image.height > 256**2:
        image, kind = image.copy(), "jpeg"
        image.thumbnail(_LARGEST_PREVIEW)
    image.save(file, kind, quality=92)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
