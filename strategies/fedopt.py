"""Server optimisers on the sites' mean change Δ (Hsu et al. 2019; Reddi et al. 2021).

They step trainable tensors only. Statistics take the plain mean, so a variance stays positive.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedsilo_core.settings import Positive, Share
from fedsilo_core.wire import Groups, Tensors
from strategies.averaging import mean_of
from strategies.base import State, Strategy, Update

Decay = Annotated[Share, Field(lt=1)]


class ServerOptimiser(Strategy):
    moments: tuple[str, ...]
    """The names of the tensors that it keeps for each trainable one. They start at zero."""

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        mean = mean_of(updates)
        model = mean.result()
        memory: Groups = defaultdict(dict)
        for key in self.work.trainable:
            change = model[key] - state.model[key]
            moments = {
                name: state.memory[name][key] if state.memory else torch.zeros_like(change)
                for name in self.moments
            }
            # Counted from the mean, a step that equals Δ gives FedAvg to the bit.
            model[key] += self.step(change, moments, state.round) - change
            for name, moment in moments.items():
                memory[name][key] = moment
        return state.next(model, memory, mean.shares())

    def step(self, change: Tensor, moments: Tensors, number: int) -> Tensor:
        """What round `number` adds to one tensor. Puts new tensors in `moments`."""
        raise NotImplementedError


class FedAvgM(ServerOptimiser):
    """The mean change, with momentum on the server."""

    class Options(Strategy.Options):
        momentum: Decay = Field(0.3, description="β; the usual 0.9 needs hundreds of rounds")
        server_rate: Positive = Field(1.0, description="η")

    moments = ("m",)

    def step(self, change: Tensor, moments: Tensors, number: int) -> Tensor:
        """m ← βm + Δ; θ ← θ + ηm."""
        moments["m"] = change.add(moments["m"], alpha=self.options.momentum)
        return moments["m"].mul(self.options.server_rate)


class FedAdam(ServerOptimiser):
    """Adam on the server, with the mean change as its gradient."""

    class Options(Strategy.Options):
        server_rate: Positive | None = Field(
            None, description="η; if unset, each tensor moves as far as under FedAvg"
        )
        beta1: Decay = Field(0.3, description="the decay of the first moment")
        beta2: Decay = Field(0.99, description="the decay of the second moment")
        tau: Positive = Field(1e-3, description="added to √v; the larger, the less adaptive")

    moments = ("m", "v")

    def step(self, change: Tensor, moments: Tensors, number: int) -> Tensor:
        """m ← β₁m + (1 − β₁)Δ; θ ← θ + ηm/(√v + τ)."""
        moments["m"] = moments["m"].lerp(change, 1 - self.options.beta1)
        moments["v"] = self.second_moment(moments["v"], change.square())
        direction: Tensor = moments["m"] / (moments["v"].sqrt() + self.options.tau)
        if self.options.server_rate:
            return direction.mul(self.options.server_rate * self.correction(number))
        # No one η suits both a fresh head under AdamW and a pretrained backbone under SGD.
        length = direction.norm()
        return direction.mul(change.norm() / length) if length else direction

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        """v ← β₂v + (1 − β₂)Δ²."""
        return v.lerp(squared, 1 - self.options.beta2)

    def correction(self, number: int) -> float:
        """Adam's bias correction, with the count of steps that Flower's FedAdam uses."""
        first, second = (1 - b ** (number + 1) for b in (self.options.beta1, self.options.beta2))
        return float(math.sqrt(second) / first)


class FedYogi(FedAdam):
    """FedAdam with a second moment that changes by bounded steps."""

    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        """v ← v − (1 − β₂)Δ² sign(v − Δ²)."""
        return v.addcmul(squared, (v - squared).sign(), value=self.options.beta2 - 1)

    def correction(self, number: int) -> float:
        return 1.0
