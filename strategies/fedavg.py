"""FedAvg (McMahan et al. 2017): θ ← Σ pᵢ θᵢ."""

from collections.abc import Iterator

from strategies.averaging import mean_of
from strategies.base import State, Strategy, Update


class FedAvg(Strategy):
    """The weighted mean of the sites' models."""

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        mean = mean_of(updates)
        return state.next(mean.result(), weights=mean.shares())
