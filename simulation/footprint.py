"""Measures the memory of a client and of the server, by a short round of the real run."""

import contextlib
import os
import resource
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

from data.images.store import CACHE_BYTES
from fedsilo_core.digest import code_digest, digest
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import read_json, write_json
from fedsilo_core.logs import log
from fedsilo_core.wire import Packet
from models.stems import STEM_BYTES
from server_app.experiment import Experiment
from server_app.opening import Opening
from server_app.run_folder import RunFolder
from server_app.sites import BelowQuorum
from server_app.transport import InProcess
from simulation.machine import GIB

Settings = dict[str, Any]
Figures = list[float]
"""A `Footprint` on its way from another process."""
Call = Callable[[list[Settings]], Figures]

# The second step is past a schedule of one, so it has the teacher, and the optimiser's state.
_TRIAL = {
    "rounds": 1,
    "local-steps": 2,
    "seed": 0,
    "training": {"schedule-steps": 1},
    "resources": {"clients": None, "cpus-per-client": None},
    "report": {"cross-site": False, "local-models": False},
}
_IMAGES_SCORED = 16
_MARGIN = 1.2  # later batches may be larger, and the allocator's blocks fragment
_CUDA_CONTEXT_GIB = 0.6  # which PyTorch's allocator does not count


@dataclass(frozen=True)
class Footprint:
    """In GiB, with a margin."""

    host: float
    """Of main memory, for a client or the server, once its image cache is full."""
    client: float = 0.0
    """Of GPU memory, as is the server's."""
    server: float = 0.0


def measured(experiments: Sequence[Experiment], place: str, call: Call) -> Footprint | None:
    """Of the largest experiment. `call` runs `measure` at `place`, unless that was done before.

    None if the trial fails. The run itself then says why, and records it.
    """
    trials = {digest(t): t for t in (e.changed(_TRIAL).dump() for e in experiments)}
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    key = digest([sorted(trials), place, code_digest(), torch.__version__])
    kept = caches / "fedsilo/memory" / f"{key}.json"
    with contextlib.suppress(OSError, UserError, TypeError):
        return Footprint(*read_json(kept))
    log.info("measuring a client's memory")
    try:
        figures = call(list(trials.values()))
    except (UserError, RunFailed):
        return None
    with contextlib.suppress(OSError):
        write_json(kept, figures)
    return Footprint(*figures)


def measure(trials: list[Settings]) -> Figures:
    """Only in a process that has done nothing else."""
    client, server = (max(peaks) for peaks in zip(*map(_try_out, trials), strict=True))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    on_gpu = (peak and _MARGIN * peak + _CUDA_CONTEXT_GIB for peak in (client, server))
    return [(_MARGIN * resident + CACHE_BYTES + STEM_BYTES) / GIB, *on_gpu]


class _Metered(InProcess):
    """What is reserved while a site works counts as the client's, and the rest as the server's."""

    client = server = 0.0

    def poll(self, ticket: tuple[str, Packet]) -> Packet:
        self.server = max(self.server, _gpu_peak())
        reply = super().poll(ticket)
        self.client = max(self.client, _gpu_peak())
        return reply


def _try_out(trial: Settings) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = RunFolder(Path(name))
        meter = _Metered(folder.sites)
        opening = Opening(Experiment.parse(trial), folder, meter)
        work, sites = opening.strategy.work, opening.sites(1, [])
        with contextlib.suppress(BelowQuorum):
            opening.strategy.round(replace(opening.checkpoint.state, round=1), sites)
            sites.settle()
        if any(row["status"] != "ok" for row in sites.rows.values()):
            raise RunFailed("a site failed, so its memory is unknown")
        if opening.target_test:
            with work.autocast():
                work.task.evaluate(work.model, opening.target_test[:_IMAGES_SCORED])
        return meter.client, max(meter.server, _gpu_peak())


def _gpu_peak() -> float:
    """GiB, since the last call."""
    if not torch.cuda.is_initialized():
        return 0.0
    peak = torch.cuda.max_memory_reserved() / GIB
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak
