"""A backbone's frozen first layers see the same scored images in every round, so they run once."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

STEM_BYTES = 2**29


class Stems:
    """Their outputs, by the content of the batch. On a CPU only, as a GPU would have to wait."""

    def __init__(self, budget: int = STEM_BYTES) -> None:
        self._budget = budget
        self._kept: dict[bytes, list[Tensor]] = {}
        self._free, self._owner, self._keeps = budget, b"", True

    @contextmanager
    def serving(self, backbone: Any, *, again: bool) -> Iterator[None]:
        """Around a `Backbone`'s passes in evaluation mode. `again` if these images will return."""
        stem = [*backbone.body.children()][: backbone.stem_layers]
        if stem and backbone.mean.device.type == "cpu":
            owner = _digest(t for layer in stem for t in layer.state_dict().values())
            if owner != self._owner:
                self._kept, self._free, self._owner = {}, self._budget, owner
            backbone.stems, self._keeps = self, again
        try:
            yield
        finally:
            backbone.stems = None

    def maps(self, body: Any, count: int, images: Tensor) -> list[Tensor]:
        """What `body`, a timm `FeatureListNet`, gives. Its first `count` layers are the stem."""
        layers = list(body.items())
        precision = torch.tensor(torch.is_autocast_enabled("cpu"))
        key = _digest([precision, images.permute(0, 2, 3, 1)])  # as it lies in memory
        if not (stem := self._kept.get(key)):
            stem = _run(layers[:count], body.return_layers, images)
            size = sum(tensor.nbytes for tensor in set(stem))
            if self._keeps and size <= self._free:  # the newest must not evict what comes next
                self._kept[key], self._free = stem, self._free - size
        *early, passed_on = stem
        return early + _run(layers[count:], body.return_layers, passed_on.clone())[:-1]


def _run(layers: list[tuple[str, nn.Module]], wanted: Iterable[str], x: Tensor) -> list[Tensor]:
    """The wanted layers' outputs, and then the last layer's."""
    outputs = []
    for name, layer in layers:
        x = layer(x)
        outputs += [x] * (name in wanted)
    return [*outputs, x]


def _digest(tensors: Iterable[Tensor]) -> bytes:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(str(tensor.shape).encode())
        hashed.update(tensor.reshape(-1).numpy().data)
    return hashed.digest()
