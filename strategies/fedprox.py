"""FedProx (Li et al. 2020): the local loss gains (μ/2)‖θᵢ − θ‖²."""

import torch
from pydantic import Field

from fedsilo_core.settings import NonNegative
from strategies.base import SiteHalf
from strategies.fedavg import FedAvg


class ProximalSite(SiteHalf):
    def begin(self) -> None:
        self._starts = [(p, p.detach().clone()) for p in self.work.parameters().values()]

    @torch.no_grad()
    def gradients(self, step: int) -> None:
        """The term's gradient, μ(θᵢ − θ), needs no graph."""
        for parameter, start in self._starts:
            if parameter.grad is not None:
                parameter.grad.add_(parameter - start, alpha=self.options.mu)


class FedProx(FedAvg):
    """FedAvg, with each site pulled towards the round's global model."""

    class Options(FedAvg.Options):
        mu: NonNegative = Field(0.01, description="the strength of the pull; 0 is FedAvg")

    Site = ProximalSite
