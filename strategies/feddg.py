"""FedDG's amplitude mixing (Liu et al. 2021), with the public target as the foreign style.

An image keeps its phase, and its lowest frequencies take the amplitude (1 − λ)A + λA′ of a target
image. Sites share no spectra.
"""

import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedsilo_core.settings import Share
from models.task import Batch
from strategies.base import Needs, SiteHalf
from strategies.fedavg import FedAvg


class RestyledSite(SiteHalf):
    wants_target = True

    def images(self, batch: Batch) -> Batch:
        shares = (self.options.strength * torch.rand(len(batch.images))).tolist()
        rows = zip(batch.images, batch.target_images, shares, strict=True)
        return replace(batch, images=[restyled(*row, self.options.window) for row in rows])


class FedDg(FedAvg):
    """FedAvg on training images that borrow the target's colours and lighting."""

    class Options(FedAvg.Options):
        window: Annotated[Share, Field(lt=0.5)] = Field(
            0.01, description="β: frequencies up to β × the shorter side are mixed"
        )
        strength: Share = Field(1.0, description="λ is uniform from 0 to this; 0 is FedAvg")

    Site = RestyledSite
    needs = Needs(target=True)


def restyled(image: Tensor, style: Tensor, share: float, window: float) -> Tensor:
    """uint8 [3, H, W]; `style` may have another size.

    So few frequencies change that two thin matrix products are cheaper than a whole FFT.
    """
    highest = int(window * min(*image.shape[1:], *style.shape[1:]))
    own, foreign = _spectrum(image, highest), _spectrum(style, highest)
    change = share * (foreign.abs() - own.abs()) * torch.exp(1j * own.angle())
    down, across = (_waves(length, highest) for length in image.shape[1:])
    columns = down @ change
    shift = columns.real @ across.real.T - columns.imag @ across.imag.T
    return (image + shift).round_().clamp_(0, 255).to(torch.uint8)


def _spectrum(image: Tensor, highest: int) -> Tensor:
    """[3, F, F], divided by the number of pixels so that sizes compare."""
    down, across = (_waves(length, highest) for length in image.shape[1:])
    pixels = image.float()
    rows = torch.complex(pixels @ across.real, -(pixels @ across.imag))
    return down.mH @ rows / image[0].numel()


def _waves(length: int, highest: int) -> Tensor:
    """[length, F]: exp(2πi·f·n/length) for each frequency f from −highest to highest."""
    turns = torch.outer(torch.arange(length) / length, torch.arange(-highest, highest + 1.0))
    return torch.exp(2j * math.pi * turns)
