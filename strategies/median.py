"""The coordinate-wise median and trimmed mean (Yin et al. 2018). Sites count equally."""

import functools
from collections.abc import Iterator, Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedsilo_core.logs import log
from fedsilo_core.settings import Whole
from strategies.averaging import normalised
from strategies.base import Needs, State, Strategy, Update

CHUNK = 2**15
"""Coordinates at a time: so many of every site stay in the processor's cache."""
_COUNTED = 2**17  # about so many coordinates, evenly spaced, estimate the sites' shares


class Median(Strategy):
    """Each coordinate's middle value, which a minority of faulty sites cannot drag away."""

    needs = Needs(single_updates=True, sites=3)

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        models = {update.site: update.model for update in updates}
        if len(models) < self.needs.sites:
            log.warning("round %d: too few sites replied to outvote a faulty one", state.round)
        cut = self.cut(len(models))
        columns = {key: [model[key] for model in models.values()] for key in state.model}
        result = {key: middle_mean(tensors, cut) for key, tensors in columns.items()}
        supplied = _supplied([columns[key] for key in self.work.trainable], cut)
        return state.next(result, weights=normalised(dict(zip(models, supplied, strict=True))))

    def cut(self, sites: int) -> int:
        """How many values go from each end."""
        return (sites - 1) // 2


class TrimmedMean(Median):
    """Each coordinate's mean without its highest and lowest values."""

    class Options(Strategy.Options):
        faulty: Whole = Field(1, description="so many values go from each end")

    @property
    def needs(self) -> Needs:  # type: ignore[override]
        return Needs(single_updates=True, sites=2 * self.options.faulty + 1)

    def cut(self, sites: int) -> int:
        return int(min(self.options.faulty, super().cut(sites)))


def middle_mean(tensors: Sequence[Tensor], cut: int) -> Tensor:
    """The mean without `cut` values at each end. Integer counters take the lower median.

    A sorting network orders whole chunks with `minimum` and `maximum`, which vectorise. Sorting
    each coordinate's few values by itself is many times slower.
    """
    if not tensors[0].is_floating_point():
        return torch.stack(list(tensors)).median(0).values
    count = len(tensors)
    result = torch.empty_like(tensors[0], memory_format=torch.contiguous_format)
    for out, *chunks in zip(*(t.reshape(-1).split(CHUNK) for t in (result, *tensors)), strict=True):
        spare, *rows = torch.stack([chunks[0], *chunks]).unbind()
        for low, high in _comparisons(count):
            torch.minimum(rows[low], rows[high], out=spare)
            torch.maximum(rows[low], rows[high], out=rows[high])
            rows[low], spare = spare, rows[low]
        total, *others = rows[cut : count - cut]
        for row in others:
            total += row
        torch.div(total, count - 2 * cut, out=out)
    return result


@functools.cache
def _comparisons(count: int) -> list[tuple[int, int]]:
    """Batcher's odd-even merge sort, for any number of values."""
    pairs = []
    for level in range((count - 1).bit_length()):
        run = 2**level  # sorted runs of this length merge in pairs
        for gap in (run >> shift for shift in range(level + 1)):
            for start in range(gap % run, count - gap, 2 * gap):
                lows = range(start, min(start + gap, count - gap))
                pairs += [(i, i + gap) for i in lows if i // (2 * run) == (i + gap) // (2 * run)]
    return pairs


def _supplied(columns: Sequence[Sequence[Tensor]], cut: int) -> list[float]:
    """How many of the counted coordinates each site supplied. Equal values share the credit."""
    stride = sum(tensors[0].numel() for tensors in columns) // _COUNTED | 1
    values = torch.cat([torch.stack([t.reshape(-1)[::stride] for t in ts]) for ts in columns], 1)
    ordered = values.sort(0).values
    kept = ((values >= ordered[cut]) & (values <= ordered[-1 - cut])).double()
    return (kept / kept.sum(0)).sum(1).tolist()
