"""Muon (Jordan et al. 2024): a hidden layer moves equally far in every direction of its momentum.

W ← W − η·s·√max(m, n)·UVᵀ, where UΣVᵀ is the momentum as an m × n matrix. The scale lets one rate
serve AdamW too (Liu et al. 2025), which steps biases, norms and thin layers. PyTorch's own Muon
takes neither those nor convolutions. Unlike the authors, we count wide embeddings and output layers
as hidden.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fedsilo_core.hardware import Precision, autocast

_UPDATE_RMS = 0.4  # s
_LEAST_SIDE = 64
_QUINTIC = (3.4445, -4.775, 2.0315)
_ITERATIONS = 4


class Muon(torch.optim.AdamW):
    def __init__(
        self, groups: Iterable[dict[str, Any]], precision: Precision, **options: Any
    ) -> None:
        super().__init__(groups, **options)
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and _is_hidden(weight):
                    self._step_matrix(weight, weight.grad, group)
                    weight.grad = None  # so AdamW leaves it alone
        return super().step(closure)

    def _step_matrix(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[weight]):
            state["momentum"] = torch.zeros_like(weight)
        momentum = state["momentum"].lerp_(gradient, 1 - group["betas"][0]).flatten(1)
        with autocast(weight.device, self.precision):
            direction = orthogonalised(momentum).reshape(weight.shape)
        length = _UPDATE_RMS * math.sqrt(max(momentum.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(direction, alpha=group["lr"] * length)


def orthogonalised(matrix: Tensor) -> Tensor:
    """UΣVᵀ → roughly UVᵀ, by the Newton-Schulz iteration X ← aX + (bA + cA²)X with A = XXᵀ."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _is_hidden(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(len(weight), weight[0].numel()) >= _LEAST_SIDE
