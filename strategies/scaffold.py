"""SCAFFOLD (Karimireddy et al. 2020): each local step also moves by −η(c − cᵢ).

After a round, cᵢ ← cᵢ − c − Δᵢ/Ση: the site's mean step without that correction. Under plain SGD
this is the paper's rule. The correction bypasses the optimiser, because Adam would blow a small,
steady addition to the gradient up to full steps, and training would collapse.

c is the weighted mean of the cᵢ that came in, so a site that leaves or loses its state leaves no
lasting bias. Variates are in units of the base learning rate, so η is the schedule's factor.
"""

import torch
from pydantic import Field

from fedsilo_core.settings import Share
from fedsilo_core.wire import Groups
from strategies.averaging import means_of
from strategies.base import SiteHalf, Sites, State, Strategy


class CorrectedSite(SiteHalf):
    def begin(self) -> None:
        self._parameters, shared = self.work.parameters(), self.received.get("variate", {})
        self._corrections = {
            key: (self.options.strength * (shared[key] - own)).to(self.work.device)
            for key, own in self.memory.items()
        }
        self._summed_rates = 0.0

    @torch.no_grad()
    def gradients(self, step: int) -> None:
        rate = self.work.task.training.rate_factor(step)
        self._summed_rates += rate
        for key, correction in self._corrections.items():
            self._parameters[key].sub_(correction, alpha=rate)

    def finish(self, reply: Groups) -> Groups:
        start, end = self.received["model"], reply["model"]
        self.memory = {k: (start[k] - end[k]) / self._summed_rates for k in self._parameters}
        for key, correction in self._corrections.items():
            self.memory[key] -= correction.cpu()
        return reply | {"variate": self.memory}


class Scaffold(Strategy):
    """FedAvg, with control variates against each site's drift."""

    class Options(Strategy.Options):
        strength: Share = Field(1.0, description="the multiple of c − cᵢ; 0 is FedAvg")

    Site = CorrectedSite
    sends = "the model and its control variate, which doubles the traffic"

    def round(self, state: State, sites: Sites) -> State:
        variate = {key: state.model[key] for key in self.work.trainable}
        expect = {"model": state.model, "variate": variate}
        means = means_of(sites.call("train", {"model": state.model} | state.memory, expect))
        memory = {"variate": means["variate"].result()}
        return state.next(means["model"].result(), memory, means["model"].shares())
