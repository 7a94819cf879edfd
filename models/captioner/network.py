"""DeXTr: backbone → embedding → comparison with normal images → decoder."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedsilo_core.hardware import to_device
from models.backbones import Backbone
from models.captioner.contrast import ContrastiveAttention, Product
from models.captioner.decoders import DecoderState
from models.captioner.dropout import Dropout
from models.captioner.plain import PlainTransformer
from models.captioner.settings import CaptionerSettings
from models.captioner.text.labeller import FINDINGS
from models.captioner.xlinear import CELU_ALPHA
from models.captioner.xtransformer import XTransformer
from models.task import device_of

if TYPE_CHECKING:
    from models.captioner.normals import NormalBank

PIXELS_AT_ONCE = 16 * 448**2
CPU_PIXELS_AT_ONCE = 512**2


class TokenEmbedding(nn.Module):
    """LayerNorm(CELU(Linear x)) + position: [B, L, channels] → [B, L, d]."""

    def __init__(self, settings: CaptionerSettings, channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, settings.width)
        nn.init.uniform_(self.linear.weight, -0.1, 0.1)
        nn.init.zeros_(self.linear.bias)
        self.norm = nn.LayerNorm(settings.width)
        self.positions = None
        if settings.positions:
            # Starting as a mix of row and column, the code tells left from right at once.
            axis = torch.linspace(-1, 1, settings.grid)
            places = torch.cartesian_prod(axis, axis)
            self.positions = nn.Parameter(places @ torch.randn(2, settings.width))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(F.celu(self.linear(tokens), CELU_ALPHA))
        return tokens if self.positions is None else tokens + self.positions


class FindingHead(nn.Module):
    """Tokens [B, L, d] → a logit for each of `FINDINGS`, mostly from the tokens that show it.

    Only a few words of a report depend on the image, so they alone teach a backbone slowly.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, len(FINDINGS))
        nn.init.constant_(self.linear.bias, -2)  # findings are rare

    def forward(self, tokens: Tensor) -> Tensor:
        # A hard maximum can settle on a token that never changes, and then learns nothing.
        return self.linear(tokens).float().logsumexp(1) - math.log(tokens.shape[1])


class Captioner(nn.Module):
    site_bank: "NormalBank | None" = None
    """Set on a loaded model for prediction alone. It is no part of the state dict."""

    def __init__(
        self, settings: CaptionerSettings, vocabulary: int, *, initial: bool = False
    ) -> None:
        super().__init__()
        self.settings = settings
        frozen = {"all": 0, "last": settings.stride // 2, "none": settings.stride}
        self.backbone = Backbone(
            settings.backbone,
            [settings.stride],
            pretrained=initial and settings.pretrained,
            weights=settings.weights if initial else None,
            frozen_stride=frozen[settings.trained_blocks],
            live_statistics=settings.live_statistics,
        )
        (channels,) = self.backbone.channels
        self.embeds_first = settings.order == "embed-first"
        self.embedding = TokenEmbedding(settings, channels)
        self.dropout = Dropout(settings.block_dropout if settings.embedding_dropout else 0.0)
        width = settings.width if self.embeds_first else channels
        self.findings = FindingHead(width) if settings.finding_loss else None
        self.contrast: ContrastiveAttention | Product | None = None
        if settings.normals != "none":
            contrast = Product if settings.difference == "product" else ContrastiveAttention
            self.contrast = contrast(settings, width)
        decoder = XTransformer if settings.decoder == "x-linear" else PlainTransformer
        self.decoder: XTransformer | PlainTransformer = decoder(settings, vocabulary)

    def pixels(self, images: Sequence[Tensor]) -> Tensor:
        """uint8 images at the model's size → float32 [B, 3, S, S] on its device."""
        return to_device(torch.stack(list(images)), device_of(self)).float()

    def encode(self, pixels: Tensor) -> Tensor:
        """The tokens [B, L, ·] that are compared with those of normal images."""
        (maps,) = self.backbone(pixels)
        if maps.shape[-1] != self.settings.grid:  # a backbone that does not pad
            maps = F.adaptive_avg_pool2d(maps, self.settings.grid)
        tokens = maps.flatten(2).mT
        return self.embedding(tokens) if self.embeds_first else tokens

    def encode_in_turn(self, images: Sequence[Tensor]) -> Iterator[Tensor]:
        """The tokens of a few uint8 images at a time. A CPU is fastest on what fits its cache."""
        pixels = CPU_PIXELS_AT_ONCE if device_of(self).type == "cpu" else PIXELS_AT_ONCE
        size = max(pixels // self.settings.image_size**2, 1)
        for start in range(0, len(images), size):
            yield self.encode(self.pixels(images[start : start + size]))

    def read(self, tokens: Tensor, normals: Tensor | None = None) -> DecoderState:
        """Ready the decoder. Without `normals` [B, ·, ·], the stand-in takes their place."""
        parts = [self.dropout(tokens) if self.embeds_first else tokens]
        if self.contrast is not None:
            normals = self.contrast.stand_in[None] if normals is None else normals
            compared = self.contrast(parts[0], normals)
            parts = [*parts, compared] if self.settings.concat else [compared]
        if not self.embeds_first:
            parts = [self.dropout(self.embedding(part)) for part in parts]
        return self.decoder.read(torch.cat(parts, dim=1))

    def forward(self, pixels: Tensor, ids: Tensor, normals: Tensor | None = None) -> Tensor:
        """The logits [B, T, vocabulary] of the token that follows each of `ids` [B, T]."""
        return self.decoder(ids, self.read(self.encode(pixels), normals))


def pooled(tokens: Tensor) -> Tensor:
    """An image's features: its mean token, in float32."""
    return tokens.float().mean(1)


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, even in the middle of a training step."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode
        torch.clear_autocast_cache()  # its copies of the weights now lack a gradient
