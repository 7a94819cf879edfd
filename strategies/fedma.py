"""FedMA (Wang et al. 2020) at a fixed width: match hidden units, then average.

Units are matched by their weights, a layer at a time with the Hungarian algorithm, until no
layer gains (the weight matching of Ainsworth et al. 2023). Nothing is retrained or widened.
"""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from fedsilo_core.logs import log
from fedsilo_core.wire import Tensors
from models.optional import HiddenLayer, Permutable
from strategies.averaging import WeightedMean
from strategies.base import Needs, State, Strategy, Update

_MOST_SWEEPS = 10


class FedMa(Strategy):
    """FedAvg, after reordering each site's hidden units to match the others'."""

    needs = Needs(protocol=Permutable, single_updates=True)

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        layers = cast(Permutable, self.work.task).hidden_layers()
        mean = WeightedMean()
        for update in updates:
            model = matched(update.model, mean.result() or update.model, layers)
            if model is not update.model:
                log.info("round %d: fedma reordered units of %s", state.round, update.site)
            mean.add(update.site, model, update.weight)
        return state.next(mean.result(), weights=mean.shares())


def matched(model: Tensors, reference: Tensors, layers: Sequence[HiddenLayer]) -> Tensors:
    """The same function as `model`, with its units in the order nearest to `reference`."""
    for _ in range(_MOST_SWEEPS * (model is not reference)):
        before = model
        for layer in layers:
            similarity = _units(reference, layer) @ _units(model, layer).T
            order = torch.from_numpy(linear_sum_assignment(similarity, maximize=True)[1])
            if similarity[:, order].double().trace() > similarity.double().trace():
                model = permuted(model, layer, order)
        if model is before:
            break
    return model


def permuted(model: Tensors, layer: HiddenLayer, order: Tensor) -> Tensors:
    rows = {key: model[key][order] for key in layer.rows}
    return model | rows | {key: model[key][:, order] for key in layer.columns}


def _units(model: Tensors, layer: HiddenLayer) -> Tensor:
    """[units, ·]: all weights into and out of each unit."""
    parts = [model[key] for key in layer.rows] + [model[k].transpose(0, 1) for k in layer.columns]
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1)
