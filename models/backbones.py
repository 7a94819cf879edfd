"""Any timm network as a source of feature maps, for every task."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedsilo_core.errors import UserError, unknown_name
from models.backbone_weights import load_weights
from models.quick_layers import speed_up
from models.stems import Stems

_PROBE_SIZE = (96, 128)
_LEAST_STEM_STRIDE = 8  # finer maps are too large to keep


class Backbone(nn.Module):
    """RGB in [0, 255], [B, 3, H, W] → a map [B, C, H/stride, W/stride] for each of `strides`.

    Everything up to the map of stride `frozen_stride` is frozen. BatchNorm layers keep their
    statistics unless `live_statistics`: small batches would make them noisy.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        strides: Sequence[int],
        *,
        pretrained: bool = False,
        weights: Path | None = None,
        frozen_stride: int = 0,
        live_statistics: bool = False,
    ) -> None:
        super().__init__()
        stage_of = _stages(name)
        if missing := set(strides) - set(stage_of):
            raise UserError(
                f"the backbone '{name}' has no map of stride {min(missing)}; "
                f"its strides are {sorted(stage_of)}"
            )
        frozen = [stride for stride in stage_of if stride <= min(frozen_stride, max(strides))]
        stages = sorted({stage_of[stride] for stride in [*strides, *frozen[-1:]]})
        self.body = _create(name, stages, pretrained, weights)
        speed_up(self.body)
        self.strides = tuple(strides)
        self.live_statistics = live_statistics
        self.stems: Stems | None = None
        self._outputs = [stages.index(stage_of[stride]) for stride in strides]
        for key in ("mean", "std"):
            values = torch.tensor(self.body.pretrained_cfg[key]) * 255
            self.register_buffer(key, values.view(1, 3, 1, 1))

        maps = self._probe(name)
        self.channels = [maps[index].shape[1] for index in self._outputs]
        fixed = self._upstream(maps[stages.index(stage_of[frozen[-1]])]) if frozen else set()
        trained = self._upstream(maps[-1]) - fixed
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trained)
        self.stem_layers = _frozen_layers(self.body) * (frozen_stride >= _LEAST_STEM_STRIDE)
        self.train()

    def forward(self, images: Tensor) -> list[Tensor]:
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        maps = self._maps(images)
        return [maps[index] for index in self._outputs]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                trains = any(parameter.requires_grad for parameter in layer.parameters())
                layer.training = mode and self.live_statistics and trains
        return self

    def _maps(self, images: Tensor) -> list[Tensor]:
        maps: list[Tensor]
        if self.stems:
            maps = self.stems.maps(self.body, self.stem_layers, images)
        else:
            maps = self.body(images)
        if getattr(self.body, "output_fmt", None) == "NHWC":
            return [features.permute(0, 3, 1, 2) for features in maps]
        return maps

    @torch.enable_grad()
    def _probe(self, name: str) -> list[Tensor]:
        self.eval()
        try:
            return self._maps(torch.zeros(1, 3, *_PROBE_SIZE))
        except (AssertionError, RuntimeError) as error:
            raise UserError(f"the backbone '{name}' takes one image size only: {error}") from None

    @torch.enable_grad()
    def _upstream(self, features: Tensor) -> set[nn.Parameter]:
        """The parameters that a map depends on. Module names differ between architectures."""
        parameters = [p for p in self.body.parameters() if p.requires_grad]
        found = torch.autograd.grad(
            features.sum(), parameters, allow_unused=True, retain_graph=True
        )
        return {p for p, gradient in zip(parameters, found, strict=True) if gradient is not None}


def _frozen_layers(body: nn.Module) -> int:
    """How many come before the first that trains, in a network that is a plain chain of layers."""
    if not isinstance(body, nn.ModuleDict) or getattr(body, "concat", True):
        return 0
    trains = [any(p.requires_grad for p in layer.parameters()) for layer in body.children()]
    return [*trains, True].index(True)


def _stages(name: str) -> dict[int, int]:
    """The index of the deepest stage of each stride."""
    import timm  # takes a second, which a mistake in an experiment file should not wait for

    if not timm.is_model(name):
        raise UserError(unknown_name("timm backbone", name, timm.list_models()))
    try:
        with torch.device("meta"):
            outline: Any = timm.create_model(name, features_only=True)
    except RuntimeError as error:
        raise UserError(f"the backbone '{name}' cannot give feature maps: {error}") from None
    return {stage["reduction"]: index for index, stage in enumerate(outline.feature_info.info)}


def _create(name: str, stages: list[int], pretrained: bool, weights: Path | None) -> Any:
    import timm

    # It would warn of the classifier's weights, which are left out on purpose.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    try:
        body = timm.create_model(
            name, features_only=True, out_indices=stages, pretrained=pretrained and not weights
        )
    except Exception as error:  # the hub's client raises many kinds
        raise UserError(
            f"cannot load the weights of '{name}' from the Hugging Face hub: "
            f"{error}. Without a network, name a local file in `model.weights`"
        ) from None
    if weights:
        load_weights(body, name, weights)
    return body
