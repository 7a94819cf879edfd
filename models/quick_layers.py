"""Stand-ins for the backbone layers that PyTorch computes slowly on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def speed_up(network: nn.Module) -> None:
    """The layers keep their weights and names."""
    from timm.layers.activations import GELU

    for layer in network.modules():
        depthwise = type(layer) is nn.Conv2d and layer.groups == layer.in_channels > 1
        if depthwise and (layer.stride != (1, 1) or layer.kernel_size != (3, 3)):
            layer.__class__ = _Depthwise
        elif type(layer) is GELU:
            layer.__class__ = _Gelu  # type: ignore[assignment]


class _Depthwise(nn.Conv2d):
    """In bfloat16, oneDNN's gradient is many times slower unless 3 × 3 with stride 1."""

    def forward(self, features: Tensor) -> Tensor:
        trains = torch.is_grad_enabled() and (features.requires_grad or self.weight.requires_grad)
        if not (trains and features.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).to(features.dtype)


class _Gelu(nn.Module):
    """oneDNN's is twice as fast, but PyTorch calls it only for contiguous tensors."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_contiguous():
            return functional.gelu(features)
        return functional.gelu(features.movedim(1, -1)).movedim(-1, 1)
