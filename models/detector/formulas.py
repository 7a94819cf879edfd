"""The Probabilistic Teacher's formulas (Chen et al., ICML 2022), element by element.

`gaussians` is […, 8]: four means μ, then four logits s of the variances v = σ(s). All is computed
in float32 and in the log domain, where outliers keep their gradient.
"""

import math

import torch
from torch import Tensor

MIN_VARIANCE = 1e-4
_NORMALISER_OFFSET = 0.3  # bounds the loss from below as v → 0
_LOG_2_PI_E = math.log(2 * math.pi * math.e)


def gaussian_loss(target: Tensor, gaussians: Tensor) -> Tensor:
    """ℓ = (t − μ)²/(2v) + ½ ln(2π(v + 0.3)): […, 4]."""
    mean, variance = _moments(gaussians)
    normaliser = (2 * math.pi * (variance + _NORMALISER_OFFSET)).log()
    return ((target - mean).square() / variance + normaliser) / 2


def gaussian_divergence(target: Tensor, target_variance: Tensor, gaussians: Tensor) -> Tensor:
    """KL(teacher ‖ student) = ½ ln(v/ṽ) − ½ + (ṽ + (μ − t)²)/(2v): […, 4]."""
    mean, variance = _moments(gaussians)
    target_variance = target_variance.clamp(min=MIN_VARIANCE)
    spread = (target_variance + (mean - target).square()) / variance
    return ((variance / target_variance).log() - 1 + spread) / 2


def sharpen(logits: Tensor, temperature: float) -> Tensor:
    """q = softmax(z/τ)."""
    return (logits / temperature).softmax(-1)


def class_focal_weight(logits: Tensor, exponent: float) -> Tensor:
    """(1 − H(softmax z)/ln(K + 1))^λ: […, K + 1] → […]."""
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
    weight: Tensor = (1 - entropy / math.log(logits.shape[-1])).clamp(min=0) ** exponent
    return weight


def box_focal_weight(variance: Tensor, exponent: float) -> Tensor:
    """(1 − ln(2πe·v)/ln(2πe))^λ."""
    weight: Tensor = (-variance.clamp(MIN_VARIANCE, 1).log() / _LOG_2_PI_E).abs() ** exponent
    return weight


def _moments(gaussians: Tensor) -> tuple[Tensor, Tensor]:
    mean, logits = gaussians.float().chunk(2, -1)
    return mean, logits.sigmoid().clamp(min=MIN_VARIANCE)
