"""The costly part of X-Linear attention: h_tm = Dropout(ReLU(W (q_t ⊙ k_m) + b)) for all pairs.

Shapes: N heads of all images, T queries and M keys of width w; h has width C.

W (q ⊙ k) = (W ⊙ q) k, so q ⊙ k is never formed. h is still the model's largest tensor by far, and
its cost is that of moving it through memory. So a CPU takes a few heads at a time, which stay in
its cache, and the backward pass is written out, as autograd's would copy h several times.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from models.captioner.dropout import gain, kept

CPU_ELEMENTS_AT_ONCE = 2**19


def joint_sums(
    q: Tensor, keys: Tensor, joint: nn.Linear, score: Tensor, visible: Tensor | None, rate: float
) -> tuple[Tensor, Tensor]:
    """score · h_tm as [N, T, M], and Σ_m h_tm as [N, T, C]. h is 0 where `visible` [T, M] is."""
    inputs = [q, keys, joint.weight, joint.bias, score]
    if torch.is_autocast_enabled(q.device.type):
        inputs = [tensor.to(torch.get_autocast_dtype(q.device.type)) for tensor in inputs]
    scores, sums = _JointSums.apply(*inputs, visible, rate, torch.is_grad_enabled())
    return (scores.float() * gain(rate), sums * gain(rate)) if rate else (scores.float(), sums)


def _scaled(weight: Tensor, q: Tensor) -> Tensor:
    """W ⊙ q: [N, T · C, w]."""
    return (weight * q[:, :, None]).flatten(1, 2)


class _JointSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        keys: Tensor,
        weight: Tensor,
        bias: Tensor,
        score: Tensor,
        visible: Tensor | None,
        rate: float,
        for_backward: bool,
    ) -> tuple[Tensor, Tensor]:
        q = q.contiguous()
        (heads, length, _), sources, width = q.shape, keys.shape[1], len(weight)
        fitting = max(CPU_ELEMENTS_AT_ONCE // (length * width * sources), 1)
        ctx.at_once = fitting if q.is_cpu else heads
        biases = bias.repeat(length)[:, None]
        mask = None if visible is None else visible.to(q.dtype)[:, None]
        scores, sums, saved = [], [], []
        for some_q, some_keys in zip(q.split(ctx.at_once), keys.split(ctx.at_once), strict=True):
            h = torch.baddbmm(biases, _scaled(weight, some_q), some_keys.mT).relu_()
            h = h.view(-1, length, width, sources)
            if mask is not None:
                h *= mask
            if rate:
                h *= kept(h, rate)
            scores.append(score.expand(len(h) * length, 1, width).bmm(h.flatten(0, 1)))
            sums.append(h.sum(-1))
            if for_backward:
                saved.append(h)
        ctx.save_for_backward(q, keys, weight, score, *saved)
        return torch.cat(scores).view(heads, length, sources), torch.cat(sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_scores: Tensor, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        q, keys, weight, score, *saved = ctx.saved_tensors
        # ∂h = score ⊗ ∂scores + ∂sums ⊗ 1, which is one product of rank two.
        left = torch.stack([score.expand_as(d_sums), d_sums.to(q.dtype)], dim=-1)
        right = torch.stack([d_scores, torch.ones_like(d_scores)], dim=-2)
        d_q, d_keys = [], []
        d_weight, d_bias, d_score = (
            torch.zeros_like(like, dtype=torch.float32) for like in (weight, score, score)
        )
        parts = (tensor.split(ctx.at_once) for tensor in (q, keys, left, right))
        for h, some_q, some_keys, some_left, some_right in zip(saved, *parts, strict=True):
            d_score += (some_right[:, :, :1] @ h.mT).sum((0, 1, 2))
            # h is 0 wherever the ReLU, the mask or dropout stopped it.
            d_h = torch.ops.aten.threshold_backward(some_left @ some_right, h, 0)
            d_bias += d_h.sum(-1).sum((0, 1))
            d_h = d_h.flatten(1, 2)
            d_keys.append(_scaled(weight, some_q).mT @ d_h)
            d_scaled = (d_h @ some_keys).unflatten(1, (-1, len(weight)))
            d_q.append((d_scaled * weight).sum(2))
            d_weight += (d_scaled * some_q[:, :, None]).sum((0, 1))
        return torch.cat(d_q), torch.cat(d_keys).mT, d_weight, d_bias, d_score, None, None, None
