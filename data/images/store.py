"""Images at a model's size, decoded when they are needed."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from data.dataset import Sample
from data.images.reader import read_image

CACHE_BYTES = 2**30


class ImageStore:
    """Decodes and resizes images in parallel, and keeps the latest within a memory budget."""

    def __init__(self, resize: Callable[[Tensor], Tensor], budget: int = CACHE_BYTES) -> None:
        self._resize = resize
        self._free = budget
        self._kept: OrderedDict[Path, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, samples: Sequence[Sample]) -> list[Tensor]:
        """uint8 [3, H, W] on the CPU. They are shared: do not change them in place."""
        paths = [sample.path for sample in samples]
        if all(path in self._kept for path in paths):
            return [self._load(path) for path in paths]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self._load, paths))

    def _load(self, path: Path) -> Tensor:
        with self._lock:
            if path in self._kept:
                self._kept.move_to_end(path)
                return self._kept[path]
        image = self._resize(read_image(path))
        with self._lock:
            if self._kept.setdefault(path, image) is image:
                self._free -= image.nbytes
            while self._free < 0:
                self._free += self._kept.popitem(last=False)[1].nbytes
        return image
