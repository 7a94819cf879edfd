"""Which images each step sees. That depends on the seed, the site and the step alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from torch import Tensor

from data.dataset import Sample
from data.images import UnreadableImage
from fedsilo_core.logs import log
from fedsilo_core.seeds import generator
from models.task import Batch
from strategies.base import Workspace

_MOST_REPLACEMENTS = 5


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
        samples, images = _load(work, train, step, work.batch_size, site, "train")
        count = work.batch_size if wants_target(step) else 0
        return Batch(samples, images, _load(work, work.target, step, count, site, "target")[1])

    with ThreadPoolExecutor(1) as ahead:
        upcoming = ahead.submit(load, steps[0])
        for step in steps:
            batch = upcoming.result()
            if step + 1 in steps:
                upcoming = ahead.submit(load, step + 1)
            yield step, batch


def _load(
    work: Workspace, pool: Sequence[Sample], step: int, count: int, *stream: int | str
) -> tuple[list[Sample], list[Tensor]]:
    """Some damage shows only when an image is decoded. Then another image takes its place."""
    samples = draw(pool, step, count, work.seed, *stream)
    for attempt in range(_MOST_REPLACEMENTS):
        try:
            return samples, work.task.images.load(samples)
        except UnreadableImage as error:
            log.warning("%s; skipped", error)
            [spare] = draw(pool, step, 1, work.seed, *stream, attempt)
            samples = [spare if sample.path == error.path else sample for sample in samples]
    return samples, work.task.images.load(samples)


@functools.lru_cache(maxsize=4)
def _shuffled(count: int, epoch: int, stream: tuple[int | str, ...]) -> np.ndarray:
    return generator(*stream, epoch).permutation(count)
