"""How many simulated sites train at once, and on what."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from fedsilo_core.errors import UserError
from fedsilo_core.hardware import choose_device
from server_app.experiment import Experiment

_GIB_A_CLIENT = {"paper": 24}
_GIB_OTHERWISE = 4
_MOST_CLIENTS_A_GPU = 4
_MOST_THREADS_BESIDE_A_GPU = 8  # they only decode images
_THREAD_SCALING = 0.85  # n threads are about n^0.85 times as fast as one


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory_gib: float
    gpu_gib: tuple[float, ...] = ()

    @classmethod
    def here(cls) -> "Machine":
        """What this process may use."""
        limits = [len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1]
        if (cgroup := Path("/sys/fs/cgroup/cpu.max")).exists():
            quota, period = cgroup.read_text().split()
            limits += [max(int(quota) // int(period), 1)] if quota != "max" else []
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        memory = psutil.virtual_memory().total / 2**30
        return cls(min(limits), memory, tuple(gpu.total_memory / 2**30 for gpu in gpus))


@dataclass(frozen=True)
class Plan:
    sites: int
    clients: int
    cpus_per_client: int
    gpus: int = 0

    @property
    def gpus_per_client(self) -> float:
        """Ray's shares do not span cards, so this is one over a whole number, rounded down."""
        return math.floor(1000 / math.ceil(self.clients / self.gpus)) / 1000 if self.gpus else 0.0

    def federation_config(self) -> str:
        return (
            f"num-supernodes={self.sites} client-resources-num-cpus={self.cpus_per_client} "
            f"client-resources-num-gpus={self.gpus_per_client} init-args-num-gpus={self.gpus} "
            f"init-args-num-cpus={self.clients * self.cpus_per_client}"
        )

    def __str__(self) -> str:
        gpu = f"{self.gpus_per_client:.2g} of a GPU ({self.gpus} in use)" if self.gpus else "no GPU"
        return (
            f"{_count(self.sites, 'site')} on {_count(self.clients, 'client')}, each with "
            f"{_count(self.cpus_per_client, 'CPU')} and {gpu}"
        )


def make_plan(experiment: Experiment, machine: Machine) -> Plan:
    asked, sites = experiment.resources, len(experiment.sites)
    if asked.device == "cuda" and not machine.gpu_gib:
        choose_device("cuda")  # raises, with the advice
    gpus = 0 if asked.device == "cpu" else len(machine.gpu_gib)
    gib = _GIB_A_CLIENT.get(experiment.preset, _GIB_OTHERWISE)
    # A continued run keeps its threads on a smaller machine too, and then runs one client.
    room = min(sites, max(machine.cpus // (asked.cpus_per_client or 1), 1))
    if asked.clients and min(asked.clients, sites) > room:
        raise UserError(
            f"`resources.clients` is {asked.clients}, but {_count(machine.cpus, 'CPU')} can "
            f"serve only {room}"
        )

    def threads(clients: int) -> int:
        share = machine.cpus // clients
        return asked.cpus_per_client or (min(share, _MOST_THREADS_BESIDE_A_GPU) if gpus else share)

    def round_time(clients: int) -> float:
        return float(math.ceil(sites / clients) / threads(clients) ** _THREAD_SCALING)

    if asked.clients:
        clients = min(asked.clients, sites)
    elif gpus:
        a_gpu = min(max(int(min(machine.gpu_gib) // gib), 1), _MOST_CLIENTS_A_GPU)
        clients = min(room, gpus * a_gpu)
    else:
        most = min(room, max(int(machine.memory_gib // gib) - 1, 1))
        clients = min(range(1, most + 1), key=round_time)
    return Plan(sites, clients, threads(clients), min(gpus, clients))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
