"""Looks at the machine or the cluster, measures what must be measured, and makes the plan."""

import functools
import platform
from collections.abc import Sequence

from fedsilo_core.logs import log
from server_app.mailbox import Job
from simulation import cluster, footprint
from simulation.child import in_child
from simulation.machine import VISIBLE_GPUS, Machine
from simulation.plan import Demand, Plan, make_plan, plan_in_process
from simulation.stage import THREADS

_THREADS_TO_MEASURE = 8


def plan_for(
    demand: Demand, jobs: Sequence[Job], *, in_process: bool, ray_address: str | None
) -> Plan:
    if in_process:
        plan = plan_in_process(demand, Machine.here(with_gpus=False))
    elif ray_address:
        plan = _for_cluster(demand, jobs, ray_address)
    else:
        plan = _for_this_machine(demand, jobs)
    log.info("plan: %s%s", plan, ", in this process" * in_process)
    if plan.is_tight:
        log.warning(
            "this may not fit into the free memory; if it fails, lower `resources.clients` or "
            "`training.micro-batch`, which keeps the batch size"
        )
    return plan


def _for_this_machine(demand: Demand, jobs: Sequence[Job]) -> Plan:
    machine = Machine.here(with_gpus=demand.asked.device != "cpu")
    card = max(machine.cards, key=lambda card: card.free_gib, default=None)
    visible = {VISIBLE_GPUS: card.name if card else ""}
    cpus = min(demand.asked.cpus_per_client or _THREADS_TO_MEASURE, machine.cpus)
    threads = dict.fromkeys(THREADS, str(cpus))
    call = functools.partial(in_child, footprint.measure, environment=visible | threads)
    place = f"{platform.node()} {visible}"
    return make_plan(demand, machine, lambda: _measured(jobs, place, call))


def _for_cluster(demand: Demand, jobs: Sequence[Job], address: str) -> Plan:
    nodes = cluster.find_nodes(address, jobs[0][1].path)
    gpus = int(demand.asked.device != "cpu" and any(node.cards for node in nodes))
    call = functools.partial(cluster.measure_on, address, gpus)
    place = f"{address} {gpus}"
    return cluster.plan_cluster(demand, nodes, lambda: _measured(jobs, place, call), address)


def _measured(jobs: Sequence[Job], place: str, call: footprint.Call) -> footprint.Footprint | None:
    for experiment, folder in jobs:
        # The trial writes a demo's data, and a folder that holds files must be marked as a run's.
        is_inside = experiment.demo_data and experiment.demo_data.is_relative_to(folder.path)
        if is_inside and not folder.experiment_file.exists():
            with folder.locked():
                folder.write_experiment(experiment)
    return footprint.measured([experiment for experiment, _ in jobs], place, call)
