import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from simulation import machine, stage
from simulation.machine import GIB, Card, Machine

V2 = {
    "slurm/cpu.max": "450000 100000",
    "slurm/memory.max": 32 * GIB,
    "slurm/memory.current": 28 * GIB,
    "slurm/memory.stat": f"anon 1\ninactive_file {2 * GIB}",
    "slurm/job/cpu.max": "max 100000",
    "slurm/job/memory.max": "max",
}
V1 = {
    "cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/a/cpu.cfs_quota_us": 50000,
    "cpu,cpuacct/a/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/a/b/memory.limit_in_bytes": 8 * GIB,
    "memory/a/b/memory.usage_in_bytes": GIB,
}
CONTAINER = {"cpu.max": "200000 100000", "memory.high": 3 * GIB}


@pytest.fixture(autouse=True)
def _a_large_host(monkeypatch):
    monkeypatch.setattr(psutil, "LINUX", True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(machine, "in_child", lambda _: [70.0, 9.0])
    for name in list(os.environ):
        if name.startswith(("SLURM_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, (64, 500)),
        ("0::/slurm/job", V2, (4, 6)),
        ("4:memory:/a/b\n2:cpu,cpuacct:/a/b\n0::/", V1, (1, 7)),
        ("0::/docker/4f:2", CONTAINER, (2, 3)),
    ],
    ids=["none", "v2", "v1", "container"],
)
def test_the_tightest_control_group_binds(tmp_path, membership, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = Machine.here(root=tmp_path)
    assert (found.cpus, found.free_gib) == expected


@pytest.mark.parametrize("memory", [("SLURM_MEM_PER_NODE", "16384"), ("SLURM_MEM_PER_CPU", "4096")])
def test_a_slurm_job_keeps_to_its_allocation(tmp_path, monkeypatch, memory):
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "8", "SLURM_CPUS_PER_TASK": "4"}
    for name, value in [*job.items(), memory]:
        monkeypatch.setenv(name, value)
    found = Machine.here(root=tmp_path)
    assert (found.cpus, found.cards) == (4, ())
    assert found.free_gib + psutil.Process().memory_info().rss / GIB == pytest.approx(16, abs=0.1)
    assert stage.private_environment(tmp_path, 1, own_ray=True)["CUDA_VISIBLE_DEVICES"] == ""


def test_cards_keep_the_names_that_they_were_given(tmp_path, monkeypatch):
    assert Machine.here(root=tmp_path).cards == (Card(0, "0", 70), Card(1, "1", 9))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-5e1f")
    assert Machine.here(root=tmp_path).cards == (Card(0, "3", 70), Card(1, "GPU-5e1f", 9))
