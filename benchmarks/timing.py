"""What the benchmarks share: a clock that waits for the GPU, and the tables of results."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

FEDSILO = Path(sys.executable).with_name("fedsilo")


class Row(NamedTuple):
    """Seconds, or GiB where the name says so."""

    name: str
    ours: float
    baseline: float


@dataclass(frozen=True)
class Timer:
    device: torch.device
    clock: Callable[[], float] = time.perf_counter

    def __call__(self, work: Callable[[], object], warm_ups: int = 0, repeats: int = 1) -> float:
        """The median. A GPU is always warmed up, as it can afford it."""
        if self.device.type == "cuda":
            warm_ups, repeats = max(warm_ups, 2), max(repeats, 5)
        marks = [self._now()]
        for _ in range(warm_ups + repeats):
            work()
            marks.append(self._now())
        return statistics.median(marks[i + 1] - marks[i] for i in range(warm_ups, len(marks) - 1))

    def peak_gib(self) -> float:
        """Of the GPU's memory, since the last call."""
        if self.device.type != "cuda":
            return math.nan
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak / 2**30

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return self.clock()


def results_of(comparison: Any) -> list[dict[str, Any]]:
    """A table without its failed runs would mislead."""
    if comparison.failed:
        raise SystemExit(f"a run failed: {comparison.failed[0]['error']}")
    return comparison.results


def print_rows(rows: Iterable[Row]) -> None:
    print("| Work | Ours | Baseline | Ratio |\n|---|---|---|---|")
    for name, ours, baseline in rows:
        print(f"| {name} | {ours:.3f} | {baseline:.3f} | {baseline / ours:.2f} |", flush=True)


def mean_and_spread(values: Sequence[float], decimals: int = 1) -> str:
    """With the standard deviation over seeds, where there are several."""
    spread = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{spread}"
