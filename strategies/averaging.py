"""Weighted means of models, and the sites' weights in them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from fedsilo_core.wire import Tensors
from strategies.base import Strategy, Update

_MOST_OF_A_QUORUM = 0.8


class WeightedMean:
    """Folds models in one at a time, in float32. Integer counters take their maximum."""

    def __init__(self) -> None:
        self._mean: Tensors = {}
        self._weights: dict[str, float] = {}

    def add(self, site: str, tensors: Tensors, weight: float) -> None:
        self._weights[site] = weight
        if not weight:
            return
        share = weight / math.fsum(self._weights.values())
        for key, tensor in tensors.items():
            if key not in self._mean:
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                self._mean[key] = tensor.to(dtype, copy=True)
            elif tensor.is_floating_point():
                self._mean[key].lerp_(tensor.float(), share)
            else:
                torch.maximum(self._mean[key], tensor, out=self._mean[key])

    def result(self) -> Tensors:
        return self._mean

    def shares(self) -> dict[str, float]:
        return normalised(self._weights)


def mean_of(updates: Iterable[Update]) -> WeightedMean:
    """Of the sites' models."""
    return means_of(updates)["model"]


def means_of(updates: Iterable[Update]) -> dict[str, WeightedMean]:
    """Of each group of tensors in the replies."""
    means: dict[str, WeightedMean] = defaultdict(WeightedMean)
    for update in updates:
        for group in update.tensors:
            means[group].add(update.site, update.tensors[group], update.weight)
        del update  # before the next reply is read
    return means


def normalised(weights: Mapping[str, float]) -> dict[str, float]:
    total = math.fsum(weights.values())
    return {site: weight / total for site, weight in weights.items()}


def site_weights(
    examples: Mapping[str, int], options: Strategy.Options, quorum: int = 1
) -> dict[str, float]:
    """Shares that sum to 1. By examples, they are capped, whatever count a site claims.

    No site has more than `max_site_share` of the whole federation (of two sites, one may have two
    thirds, or they would always be equal), nor more than four fifths of any `quorum` sites.
    """
    if options.weighting != "examples" or len(examples) == 1:
        return normalised(dict.fromkeys(examples, 1.0))
    most = max(options.max_site_share, _MOST_OF_A_QUORUM)
    smallest_company = sum(sorted(examples.values())[: quorum - 1]) or math.inf
    counts = {site: min(n, smallest_company * most / (1 - most)) for site, n in examples.items()}

    cap = max(options.max_site_share, 2 / 3 if len(counts) == 2 else 1 / len(counts))
    shares, left = {}, 1.0
    for site in sorted(counts, key=counts.__getitem__, reverse=True):
        rest = math.fsum(n for other, n in counts.items() if other not in shares)
        shares[site] = min(left * counts[site] / rest, cap)
        left -= shares[site]
    return dict(sorted(shares.items()))
