"""Weighted means of models, and the sites' weights in them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from fedsilo_core.wire import Tensors
from strategies.base import Strategy, Update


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


def site_weights(examples: Mapping[str, int], options: Strategy.Options) -> dict[str, float]:
    """Shares that sum to 1. By examples, none exceeds `max_site_share`, whatever a site claims.

    Of two sites, one may have two thirds: a cap of a half would make them equal.
    """
    if options.weighting != "examples" or len(examples) == 1:
        return normalised(dict.fromkeys(examples, 1.0))
    cap = max(options.max_site_share, 2 / (len(examples) + 1))
    capped: dict[str, float] = {}
    while True:
        rest = normalised({site: n for site, n in examples.items() if site not in capped})
        shares = {site: share * (1 - cap * len(capped)) for site, share in rest.items()}
        if max(shares.values()) <= cap:
            return dict(sorted((shares | capped).items()))
        capped[max(shares, key=shares.__getitem__)] = cap
