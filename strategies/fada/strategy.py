"""FADA's options and its server half: pᵢ = (1 − floor)·softmax(ln wᵢ + gainᵢ/T) + floor·wᵢ."""

import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, StrictBool

from fedsilo_core.logs import log
from fedsilo_core.settings import Count, NonNegative, Positive, Share
from fedsilo_core.wire import Tensors
from strategies.averaging import WeightedMean
from strategies.base import Needs, State, Update
from strategies.fada.attention import gain, target_gap
from strategies.fada.site import AdversarialSite
from strategies.fedavg import FedAvg


class Fada(FedAvg):
    """Weighs sites by how they cluster the target; sites align and disentangle their features."""

    class Options(FedAvg.Options):
        attention: StrictBool = Field(True, description="weigh sites by the gap statistic")
        clusters: Count = Field(5, description="k of the k-means on the target's features")
        target_images: Annotated[Count, Field(ge=2)] = Field(
            128, description="how many target images are clustered"
        )
        temperature: Annotated[Positive, Field(ge=0.01)] = Field(
            0.1, description="of the softmax over the gains"
        )
        floor: Share = Field(0.1, description="the part of its FedAvg weight that a site keeps")
        alignment: NonNegative = Field(0.01, description="the adversarial loss's weight, or 0")
        disentanglement: NonNegative = Field(0.05, description="that loss's weight, or 0")
        information: NonNegative = Field(0.1, description="this term's weight within it, or 0")
        reconstruction: NonNegative = Field(1.0, description="this term's weight within it, or 0")

    Site = AdversarialSite

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        attention = self.options.attention
        target = attention or bool(self.options.alignment)
        return Needs(target=target, server_device=attention, single_updates=attention)

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        options = self.options
        if not options.attention:
            return super().aggregate(state, updates)
        before = self.gap(state.model)
        # Two running means give the softmax and its floor without keeping any reply.
        attended, plain = WeightedMean(), WeightedMean()
        for update in updates:
            gained = gain(before, self.gap(update.model))
            log.debug("round %d: the gain of %s is %.4f", state.round, update.site, gained)
            attention = math.exp(gained / options.temperature)
            attended.add(update.site, update.model, update.weight * attention)
            plain.add(update.site, update.model, update.weight)
        plain_shares, floor = plain.shares(), options.floor
        weights = {
            s: (1 - floor) * p + floor * plain_shares[s] for s, p in attended.shares().items()
        }
        mixed = WeightedMean()
        mixed.add("attended", attended.result(), 1 - floor)
        mixed.add("plain", plain.result(), floor)
        return state.next(mixed.result(), weights=weights)

    def gap(self, model: Tensors) -> float:
        return target_gap(self.work, model, self.options.target_images, self.options.clusters)
