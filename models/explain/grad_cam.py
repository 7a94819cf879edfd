"""Where in an image the evidence for a claim lies.

Grad-CAM (Selvaraju et al. 2017) weighs a layer's activations A by the gradient of a score y. Here

    map = Σ_c ReLU(G_c ⊙ (A_c − A⁰_c)),

with A⁰ the activations of a blurred copy of the image, and G the sum of the directions of ∂y/∂A
at blends of the two. A gradient that is averaged over places would light up every instance of a
class. One that is taken at the image alone misses clear findings, whose score has stopped rising.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from models.explain.changes import blur, slopes, stretch, unit
from models.optional import Claim, Evidence

_BASELINE_BLUR = 1 / 12  # of the image's shorter side
_BLENDS = (0.5, 0.7, 0.9, 1.0)  # the image's share
_SMOOTHING = 1 / 32  # of the side of what is explained: its box, or the whole image


def baseline(pixels: Tensor) -> Tensor:
    """The image with its layout, but without its findings or objects."""
    return blur(pixels, _BASELINE_BLUR * min(pixels.shape[1:]))


@torch.enable_grad()
def grad_cam(evidence: Evidence, pixels: Tensor, claims: Sequence[Claim]) -> list[Tensor]:
    """A map [H, W] for each claim, with a peak of 1; all 0 if nothing speaks for the claim."""
    if not claims:
        return []
    empty = baseline(pixels)
    readings = [evidence.read(empty.lerp(pixels, share).requires_grad_()) for share in _BLENDS]
    with torch.no_grad():
        rise = readings[-1].maps.float() - evidence.read(empty).maps.float()
    height, width = pixels.shape[1:]
    maps = []
    for claim in claims:
        score = torch.stack([claim.score(reading) for reading in readings]).sum()
        directions = unit(torch.cat(slopes(score, [reading.maps for reading in readings])))
        cells = (directions.sum(0) * rise[0]).relu().sum(0)
        covered = [readings[0].stride * count for count in cells.shape]
        heat = stretch(cells, [max(covered[0], height), max(covered[1], width)])[:height, :width]
        x1, y1, x2, y2 = claim.box or (0, 0, 1, 1)
        side = math.sqrt((x2 - x1) * width * (y2 - y1) * height)
        maps.append(with_peak_of_one(blur(heat, max(_SMOOTHING * side, 0.5))))
    return maps


def with_peak_of_one(heat: Tensor) -> Tensor:
    return heat / heat.max().clamp(min=1e-30)
