"""Whether a user's rule needs only the sum of the updates. Any other goes wrong under masks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from fedsilo_core.wire import Groups
from strategies.averaging import means_of
from strategies.base import State, Strategy, Update

_SHARES = {"a": 0.5, "b": 0.3, "c": 0.2}


class _MadeUpSites:
    """Replies that differ by anything from 1e-4 to 10, so that a clip or a rank shows."""

    def __init__(self, *, summed: bool) -> None:
        self.names: Sequence[str] = list(_SHARES)
        self._summed = summed
        self._random = torch.Generator().manual_seed(0)

    def call(self, verb: str, send: Groups, expect: Groups) -> Iterator[Update]:
        updates = (Update(site, share, self._reply(expect)) for site, share in _SHARES.items())
        if not self._summed:
            return updates
        mean = {group: mean.result() for group, mean in means_of(updates).items()}
        return (Update(site, share, mean) for site, share in _SHARES.items())

    def _reply(self, expect: Groups) -> Groups:
        return {g: {k: self._moved(t) for k, t in tensors.items()} for g, tensors in expect.items()}

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        return tensor + 10 ** torch.empty_like(tensor).uniform_(-4, 1, generator=self._random)


def needs_only_the_sum(strategy: Strategy, state: State) -> bool:
    """Plays a round on made-up updates, and again on their mean."""
    results = []
    try:
        for summed in (False, True):
            torch.manual_seed(0)
            after = strategy.round(
                replace(state, round=state.round + 1), _MadeUpSites(summed=summed)
            )
            results.append({"model": after.model, "memory": after.memory})
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    except Exception:  # a user's own code, which may not cope with made-up sites
        return False
    return True
