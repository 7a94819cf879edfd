"""Depthwise convolutions whose gradient a CPU computes quickly."""

import torch
from torch import Tensor, nn


def speed_up_depthwise(network: nn.Module) -> None:
    """The layers keep their weights and names."""
    for layer in network.modules():
        depthwise = type(layer) is nn.Conv2d and layer.groups == layer.in_channels > 1
        if depthwise and (layer.stride != (1, 1) or layer.kernel_size != (3, 3)):
            layer.__class__ = _Depthwise


class _Depthwise(nn.Conv2d):
    """In bfloat16, oneDNN's gradient is many times slower unless 3 × 3 with stride 1."""

    def forward(self, features: Tensor) -> Tensor:
        trains = torch.is_grad_enabled() and (features.requires_grad or self.weight.requires_grad)
        if not (trains and features.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float()).to(features.dtype)
