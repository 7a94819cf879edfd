"""Whether a user's rule needs only the sum of the updates. Any other goes wrong under masks."""

from collections.abc import Iterator, Sequence

import torch

from fedsilo_core.wire import Groups
from strategies.averaging import means_of, normalised
from strategies.base import State, Strategy, Update


class _MadeUpSites:
    """Replies that differ by anything from 1e-4 to 10, so that a clip or a rank shows."""

    def __init__(self, names: Sequence[str], *, summed: bool) -> None:
        self.names = names
        self._shares = normalised({name: 1.0 + n for n, name in enumerate(names)})
        self._summed = summed
        self._random = torch.Generator().manual_seed(0)

    def call(self, verb: str, send: Groups, expect: Groups) -> Iterator[Update]:
        updates = (self._update(site, self._reply(expect)) for site in self.names)
        if not self._summed:
            return updates
        mean = {group: mean.result() for group, mean in means_of(updates).items()}
        return (self._update(site, mean) for site in self.names)

    def _update(self, site: str, tensors: Groups) -> Update:
        share = self._shares[site]
        return Update(site, share, tensors, {"made-up": 1 / share})

    def _reply(self, expect: Groups) -> Groups:
        return {g: {k: self._moved(t) for k, t in tensors.items()} for g, tensors in expect.items()}

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        return tensor + 10 ** torch.empty_like(tensor).uniform_(-4, 1, generator=self._random)


def needs_only_the_sum(strategy: Strategy, state: State, sites: Sequence[str]) -> bool:
    """Plays the round of `state` on made-up updates, and again on their mean."""
    results = []
    try:
        for summed in (False, True):
            trial = type(strategy)(strategy.options)
            trial.work = strategy.work
            torch.manual_seed(0)
            after = trial.round(state, _MadeUpSites(sites, summed=summed))
            results.append({"model": after.model, "memory": after.memory})
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    except Exception:  # a user's own code, which may not cope with made-up sites
        return False
    return True
