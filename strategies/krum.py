"""Krum (Blanchard et al. 2017): keep the models that lie closest to their neighbours.

Of n models, each scores the sum of its squared distances to the n − f − 2 nearest others.
"""

from collections.abc import Iterator, Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedsilo_core.logs import log
from fedsilo_core.settings import Count, Whole
from fedsilo_core.wire import Tensors
from strategies.averaging import mean_of
from strategies.base import Needs, State, Strategy, Update
from strategies.median import CHUNK


class Krum(Strategy):
    """The model that agrees best with the others, or the mean of the best few."""

    class Options(Strategy.Options):
        faulty: Whole | None = Field(
            None, description="f, which needs 2f + 3 sites; if unset, as many as the sites allow"
        )
        keep: Count = Field(1, description="how many models are averaged (Multi-Krum)")

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        faulty = self.options.faulty or 0
        return Needs(single_updates=True, sites=max(2 * faulty + 3, faulty + self.options.keep))

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        replies = list(updates)
        if len(replies) < self.needs.sites:
            log.warning("round %d: too few sites replied for Krum to tell them apart", state.round)
        faulty = self.options.faulty
        if faulty is None:
            faulty = max(len(replies) - 3, 0) // 2
        neighbours = max(len(replies) - faulty - 2, 1)
        distances = squared_distances([reply.model for reply in replies], self.work.trainable)
        scores = distances.sort().values[:, 1 : 1 + neighbours].sum(1)
        best = scores.argsort(stable=True)[: self.options.keep]
        mean = mean_of(replies[row] for row in sorted(best.tolist()))
        weights = {reply.site: 0.0 for reply in replies} | mean.shares()
        return state.next(mean.result(), weights=weights)


def squared_distances(models: Sequence[Tensors], keys: Sequence[str]) -> Tensor:
    """float64 [n, n], over the named tensors."""
    count = len(models)
    upper = torch.zeros(count, count, dtype=torch.float64)
    rows, columns = torch.triu_indices(count, count, 1)
    for key in keys:
        for chunks in zip(*(model[key].reshape(-1).split(CHUNK) for model in models), strict=True):
            upper[rows, columns] += torch.pdist(torch.stack(chunks)).double().square()
    return upper + upper.T
