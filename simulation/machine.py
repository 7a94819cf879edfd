"""The CPUs, memory and GPUs that this process may use: often less than the machine has."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from simulation.child import in_child

GIB = 2**30
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# Of cgroup v2 and v1: the limit, the use, and the part of the use that the kernel can take back.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Card:
    index: int
    """As PyTorch counts the visible GPUs."""
    name: str
    """As CUDA_VISIBLE_DEVICES names it."""
    free_gib: float


@dataclass(frozen=True)
class Machine:
    cpus: int
    free_gib: float
    cards: tuple[Card, ...] = ()

    @classmethod
    def here(cls, *, with_gpus: bool = True, root: Path = Path("/")) -> "Machine":
        groups = list(_control_groups(root))
        cpus = min(_cpu_limits(groups))
        free = max(min(_memory_limits(groups, cpus)), 0) / GIB
        return cls(cpus, free, _cards() if with_gpus else ())


def allotted_gpus() -> str | None:
    """The value for CUDA_VISIBLE_DEVICES. Slurm leaves it unset in a job that has no GPU."""
    is_without = "SLURM_JOB_ID" in os.environ and "SLURM_GPUS_ON_NODE" not in os.environ
    return os.environ.get(VISIBLE_GPUS, "" if is_without else None)


def free_gpu_memory() -> list[float]:
    """In GiB. Asking leaves a CUDA context on every card, so it is done in a child."""
    import torch

    return [torch.cuda.mem_get_info(n)[0] / GIB for n in range(torch.cuda.device_count())]


def _cards() -> tuple[Card, ...]:
    import torch

    if (allotted := allotted_gpus()) == "" or not torch.cuda.is_available():
        return ()
    free = in_child(free_gpu_memory)
    names = allotted.split(",") if allotted else [str(n) for n in range(len(free))]
    return tuple(Card(n, names[n].strip(), gib) for n, gib in enumerate(free))


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and of all above them, whose limits bind it too.

    A container has its own group mounted as the top, and the folders below that do not exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents))


def _cpu_limits(groups: list[Path]) -> Iterator[int]:
    yield len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    if allotted := os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE"):
        yield int(allotted)
    for group in groups:
        old = _text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us")
        quota, period = _text(group / "cpu.max").split() or old
        if quota.isdigit():
            yield max(int(quota) // int(period), 1)


def _memory_limits(groups: list[Path], cpus: int) -> Iterator[int]:
    """Bytes that are still to be had."""
    yield psutil.virtual_memory().available
    a_node, a_cpu = (int(os.environ.get(f"SLURM_MEM_PER_{unit}", 0)) for unit in ("NODE", "CPU"))
    if mebibytes := a_node or a_cpu * cpus:
        yield mebibytes * 2**20 - psutil.Process().memory_info().rss
    for group in groups:
        stat = dict(line.split() for line in _text(group / "memory.stat").splitlines())
        for limit_file, use_file, cache in _MEMORY_FILES:
            if (limit := _text(group / limit_file)).isdigit():
                yield int(limit) - int(_text(group / use_file) or 0) + int(stat.get(cache, 0))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
