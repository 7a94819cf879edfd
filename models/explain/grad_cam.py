"""Where in an image the evidence for a claim lies.

Grad-CAM (Selvaraju et al. 2017) weighs a layer's activations A by the gradient of a score y. Here

    map = ReLU(Σ_c G_c ⊙ (A_c − A⁰_c)),

with A⁰ the activations of a blurred copy of the image, and G the sum of the directions of ∂y/∂A
at blends of the two. The published form fails in three ways. A gradient that is averaged over
places lights up every instance of a class. One that is taken at the image alone misses clear
findings, whose score has stopped rising. And the last layer's cells are larger than a nodule.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from models.explain.changes import blur, extent, slopes, stretch, unit
from models.optional import Claim, Evidence, Reading

_BASELINE_BLUR = 1 / 12  # of the image's shorter side
_MOST_CELLS = 96  # along it
_SMOOTHING, _BOX_SMOOTHING = 1 / 32, 1 / 12  # of the image's side and the box's; the less counts
_LEAST_SMOOTHING = 0.75  # cells


def baseline(pixels: Tensor) -> Tensor:
    """The image with its layout, but without its findings or objects."""
    return blur(pixels, _BASELINE_BLUR * min(pixels.shape[1:]))


@torch.enable_grad()
def grad_cam(evidence: Evidence, pixels: Tensor, claims: Sequence[Claim]) -> Iterator[Tensor]:
    """A map [H, W] for each claim, with a peak of 1; all 0 if nothing speaks for the claim."""
    if not claims:
        return
    (height, width), empty = pixels.shape[1:], baseline(pixels)
    layer = _Layer(evidence, min(height, width) / _MOST_CELLS)
    with torch.no_grad():
        rise = layer.read(pixels)[0].float() - layer.read(empty)[0].float()

    def cells_at(share: float) -> Iterator[Tensor]:
        maps, reading = layer.read(empty.lerp(pixels, share))
        for claim in claims:
            yield (unit(*slopes(claim.score(reading), [maps])) * rise).sum((0, 1))

    # One blend's graph at a time: fresh memory for all of them costs as much as their gradients.
    *earlier, last = map(cells_at, evidence.blends)
    for claim, *parts in zip(claims, *map(list, earlier), last, strict=True):
        cells = torch.stack(parts).sum(0)
        rows, columns = (layer.stride * count for count in cells.shape)  # perhaps with padding
        heat = stretch(cells, [max(rows, height), max(columns, width)])[:height, :width]
        sigma = min(_SMOOTHING, _BOX_SMOOTHING * extent(claim.box)) * math.sqrt(width * height)
        heat = blur(heat, max(sigma, _LEAST_SMOOTHING * layer.stride))
        yield with_peak_of_one(heat.relu())


def with_peak_of_one(heat: Tensor) -> Tensor:
    return heat / heat.max().clamp(min=1e-30)


class _Layer:
    """The backbone's finest stage with at least some stride, or else the last that it computes."""

    def __init__(self, evidence: Evidence, least_stride: float) -> None:
        backbone = evidence.backbone
        self._evidence, body = evidence, backbone.body
        stages = {stage["reduction"]: stage["module"] for stage in body.feature_info.info}
        self.stride = min(own for own in stages if own >= min(least_stride, backbone.strides[0]))
        # timm flattens some networks' names, and keeps others whole inside a wrapper.
        modules = {n.removeprefix("model.").replace(".", "_"): m for n, m in body.named_modules()}
        self._stage = modules[stages[self.stride].replace(".", "_")]
        self._channels_last = getattr(body, "output_fmt", None) == "NHWC"

    def read(self, pixels: Tensor) -> tuple[Tensor, Reading]:
        """The activations [1, C, h, w], and the reading that was made from them."""
        kept: list[Tensor] = []

        def keep(stage: nn.Module, inputs: object, output: Tensor) -> Tensor:
            output = output.detach().requires_grad_()  # earlier layers need keep nothing
            kept.append(output.permute(0, 3, 1, 2) if self._channels_last else output)
            # A copy goes on, which the next layer may change in place.
            return (kept[-1].permute(0, 2, 3, 1) if self._channels_last else output).clone()

        with self._stage.register_forward_hook(keep):
            reading = self._evidence.read(pixels)
        return kept[-1], reading
