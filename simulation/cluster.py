"""Plans runs on an existing Ray cluster, whose nodes share this machine's files and packages."""

import math
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import naming_unwritable
from fedsilo_core.hardware import NO_GPU
from fedsilo_core.logs import log
from server_app.report.records import counted
from simulation import footprint
from simulation.child import in_child
from simulation.machine import GIB, Card, Machine, free_gpu_memory
from simulation.plan import (
    MOST_CLIENTS_A_GPU,
    MOST_CLIENTS_A_RUN,
    MOST_THREADS,
    MOST_THREADS_BESIDE_A_GPU,
    Demand,
    Lane,
    Measure,
    Plan,
)
from simulation.stage import quiet_environment

_SECONDS_TO_CONNECT = 10
_SECONDS_TO_ANSWER = 300


def find_nodes(address: str, out: Path) -> list[Machine]:
    """Those with CPUs. Each must see the folder in which `out` will lie."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise UserError(f"--ray-address takes HOST:PORT, as `ray start` prints it, not '{address}'")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_CONNECT).close()
    except OSError as error:  # Ray itself would go on trying for minutes
        raise UserError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
    nearest = next(folder for folder in (out, *out.parents) if folder.is_dir())
    try:
        with (
            naming_unwritable(nearest),
            tempfile.NamedTemporaryFile(dir=nearest, prefix=".fedsilo-") as token,
        ):
            nodes, is_busy = _in_driver(_survey, address, token.name)
    except RunFailed as failure:
        raise UserError(
            f"cannot use the cluster at {address}: {failure}. Start fedsilo on one of its nodes, "
            "from the environment that the cluster runs in"
        ) from None
    if is_busy:
        log.warning("the cluster is in use. Flower takes all of it, so sites may have to wait")
    return [
        Machine(cpus, gib, tuple(Card(n, str(n), free) for n, free in enumerate(cards)))
        for cpus, gib, cards in nodes
    ]


def measure_on(address: str, gpus: int, trials: list[footprint.Settings]) -> footprint.Figures:
    figures: footprint.Figures = _in_driver(_measure, address, gpus, trials)
    return figures


def plan_cluster(demand: Demand, nodes: Sequence[Machine], measure: Measure, address: str) -> Plan:
    """Flower fills a cluster with workers of one size, so that size is all there is to choose.

    It is the largest that still gives each site a client, or else the smallest that fits.
    """
    asked, with_cards = demand.asked, [node for node in nodes if node.cards]
    if asked.device == "cuda" and not with_cards:
        raise UserError(NO_GPU)
    on_gpus = bool(with_cards) and asked.device != "cpu"
    nodes = with_cards if on_gpus else nodes
    widest, least = max((node.cpus for node in nodes), default=0), asked.cpus_per_client or 1
    if widest < least:
        raise UserError(f"no node of the cluster at {address} has {counted(least, 'CPU')}")
    wanted = min(asked.clients or demand.sites, demand.sites, MOST_CLIENTS_A_RUN)
    need = measure() if on_gpus or (wanted > 1 and not asked.clients) else None

    def clients_on(node: Machine, cpus: int, a_card: int) -> int:
        return min(node.cpus // cpus, len(node.cards) * a_card or node.cpus)

    def fits(size: tuple[int, int]) -> bool:
        for node in nodes:
            clients, a_card = clients_on(node, *size), size[1]
            if not need:
                if (a_card if on_gpus else clients) > 1:
                    return False
            elif clients * need.host > node.free_gib or any(
                on_gpus and a_card * need.client + need.server > c.free_gib for c in node.cards
            ):
                return False
        return True

    def served(size: tuple[int, int]) -> int:
        return min(sum(clients_on(node, *size) for node in nodes), wanted)

    most_a_card = (wanted if asked.clients else MOST_CLIENTS_A_GPU) if on_gpus else 0
    sharing = range(1, most_a_card + 1) or [0]
    sizes = [(cpus, a_card) for a_card in sharing for cpus in range(widest, least - 1, -1)]
    cpus, a_card = max(
        sizes if asked.clients else filter(fits, sizes), key=served, default=sizes[0]
    )
    most = MOST_THREADS_BESIDE_A_GPU if on_gpus else MOST_THREADS
    return Plan(
        demand.sites,
        asked.cpus_per_client or min(cpus, most),
        (Lane(served((cpus, a_card))),),
        sum(node.free_gib for node in nodes),
        need,
        is_tight=bool(need) and not fits((cpus, a_card)),
        address=address,
        # Ray's shares do not span cards, so this is one over a whole number, rounded down.
        shares=(cpus, math.floor(1000 / a_card) / 1000 if a_card else 0.0),
    )


def _in_driver(function: Callable[..., Any], address: str, *arguments: Any) -> Any:
    return in_child(function, address, *arguments, environment=quiet_environment(own_ray=False))


def _connect(address: str) -> Any:
    import ray

    ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": os.pathsep.join(sys.path)}})
    return ray


def _survey(address: str, token: str) -> tuple[list[tuple[int, float, list[float]]], bool]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    ray = _connect(address)
    total, free = ray.cluster_resources(), ray.available_resources()
    is_busy = any(free.get(kind, 0) < total.get(kind, 0) for kind in ("CPU", "GPU"))
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    sees_all_gpus = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    look = ray.remote(num_cpus=0, max_calls=1, runtime_env=sees_all_gpus)(_look_around)
    asking = [
        look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False))
        for node in nodes
    ]
    answers = ray.get([ask.remote(token) for ask in asking], timeout=_SECONDS_TO_ANSWER)
    found = []
    for node, (is_shared, gib, cards) in zip(nodes, answers, strict=True):
        if not is_shared:
            raise UserError(
                f"the node {node['NodeManagerAddress']} cannot see {Path(token).parent}; choose "
                "an --out on a file system that all nodes share"
            )
        has = node["Resources"]
        gib = min(gib, has.get("memory", math.inf) / GIB)
        found.append((int(has["CPU"]), gib, cards[: int(has.get("GPU", 0))]))
    return found, is_busy


def _look_around(token: str) -> tuple[bool, float, list[float]]:
    return Path(token).exists(), Machine.here(with_gpus=False).free_gib, free_gpu_memory()


def _measure(address: str, gpus: int, trials: list[footprint.Settings]) -> Any:
    ray = _connect(address)
    task = ray.remote(num_gpus=gpus, max_calls=1, max_retries=0)(footprint.measure)
    return ray.get(task.remote(trials))
