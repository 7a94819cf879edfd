"""The optimiser and its schedule: the part of `[training]` that all tasks share."""

import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from fedsilo_core.hardware import Precision
from fedsilo_core.settings import Count, NonNegative, Positive, Settings, Share
from models.muon import Muon

Optimizer = Literal["sgd", "adamw", "radam", "muon"]
Decay = Literal["none", "cosine", "late", "inverse-sqrt"]
Momentum = Annotated[Share, Field(lt=1)]
_FLOOR = 0.05  # lets a run that is extended past its schedule go on learning
_COOL_DOWN = 0.3


class TrainingSettings(Settings):
    optimizer: Optimizer = "adamw"
    learning_rate: Positive = 1e-3
    backbone_rate: Positive = 1.0
    """The backbone's multiple of the learning rate."""
    momentum: Momentum = 0.9
    weight_decay: NonNegative = 1e-4
    warm_up: Share = 0.05
    """The share of the schedule over which the rate rises."""
    decay: Decay = "cosine"
    clip_norm: NonNegative = 10.0
    """The limit of the gradient's global norm; 0 for none."""
    clip_value: NonNegative = 0.0
    """The limit of each gradient element; 0 for none."""
    micro_batch: Count | None = None
    """Images a forward pass; gradients accumulate up to `batch-size`."""
    precision: Precision = "auto"
    schedule_steps: Count | None = None
    """The length that schedules scale with. A run's first start sets it to all its steps."""
    robust_budget: Share = 0.0
    """The rms of adversarial changes to training images, as a share of white; 0 for none."""
    robust_steps: Count = 1
    """Steps of the search for such a change. Each costs about as much as a training step."""
    robust_share: Share = 0.5
    """The share of images that are changed."""
    robust_ramp: Share = 0.25
    """The share of the schedule over which the budget rises."""

    def steps(self, share: float) -> int:
        """A share of the schedule, in steps."""
        return round(share * (self.schedule_steps or 1))

    def rate_factor(self, step: int) -> float:
        """The multiple of the learning rate at a step, counted from 0 across all rounds."""
        warm_up = max(self.steps(self.warm_up), 1)
        if step < warm_up:
            return (step + 1) / warm_up
        if self.decay == "inverse-sqrt":
            return math.sqrt(warm_up / (step + 1))
        done = min((step - warm_up) / max(self.steps(1) - warm_up, 1), 1)
        if self.decay == "cosine":
            return _FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * done)) / 2
        if self.decay == "late":
            return _FLOOR + (1 - _FLOOR) * min((1 - done) / _COOL_DOWN, 1)
        return 1.0

    def make_optimizer(self, groups: Iterable[dict[str, Any]]) -> torch.optim.Optimizer:
        """A group may set its own `lr` and `weight_decay`."""
        shared: dict[str, Any] = {"lr": self.learning_rate, "weight_decay": self.weight_decay}
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, momentum=self.momentum, foreach=True, **shared)
        shared |= {"betas": (self.momentum, 0.98), "eps": 1e-9}
        if self.optimizer == "radam":
            return torch.optim.RAdam(groups, foreach=True, **shared)
        if self.optimizer == "muon":
            return Muon(groups, self.precision, fused=True, **shared)
        return torch.optim.AdamW(groups, fused=True, **shared)

    def take_step(self, optimizer: torch.optim.Optimizer, rate_factor: float) -> None:
        """Clip the gradients, step at that multiple of each group's rate, and clear them."""
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        if not parameters:
            return
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(parameters, self.clip_norm, foreach=True)
        if self.clip_value:
            torch.nn.utils.clip_grad_value_(parameters, self.clip_value, foreach=True)
        for group in groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * rate_factor
        optimizer.step()
        optimizer.zero_grad()
