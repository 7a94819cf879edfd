"""Which images each step sees. That depends on the seed, the site and the step alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from data.dataset import Sample
from fedsilo_core.seeds import generator
from models.task import Batch
from strategies.base import Workspace


def draw(samples: Sequence[Sample], step: int, count: int, *stream: int | str) -> list[Sample]:
    """A step's part of an endless series of shuffled epochs."""
    positions = (divmod(n, len(samples)) for n in range(step * count, (step + 1) * count))
    return [samples[_shuffled(len(samples), epoch, stream)[at]] for epoch, at in positions]


def batches(
    work: Workspace,
    site: str,
    train: Sequence[Sample],
    steps: range,
    wants_target: Callable[[int], bool],
) -> Iterator[tuple[int, Batch]]:
    """Each batch is decoded while the one before it trains."""

    def load(step: int) -> Batch:
        samples = draw(train, step, work.batch_size, work.seed, site, "train")
        count = work.batch_size if wants_target(step) else 0
        target = draw(work.target, step, count, work.seed, site, "target")
        return Batch(samples, work.task.images.load(samples), work.task.images.load(target))

    with ThreadPoolExecutor(1) as ahead:
        upcoming = ahead.submit(load, steps[0])
        for step in steps:
            batch = upcoming.result()
            if step + 1 in steps:
                upcoming = ahead.submit(load, step + 1)
            yield step, batch


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, epoch: int, stream: tuple[int | str, ...]) -> np.ndarray:
    return generator(*stream, epoch).permutation(count)
