"""Finds, before any run of a comparison trains, the mistakes that a run finds when it opens."""

from collections import Counter
from collections.abc import Iterable

import torch

from client_app.silo import SiloReader
from fedsilo_core.digest import digest
from fedsilo_core.errors import UserError
from models.registry import make_task
from models.roles import Role
from models.task import Task
from server_app.experiment import Experiment
from server_app.opening import NO_VALIDATION, write_demo_data
from simulation.arms import Design
from strategies.registry import check_model, make_strategy


def check_arms(designs: Iterable[Design]) -> None:
    """Arms that share a model or data share the work of checking it."""
    roles: dict[str, dict[str, Role]] = {}
    readable = set()
    for design in designs:
        experiment = design.experiment
        settings, task = experiment.dump(), make_task(experiment.spec)
        try:
            if (model := digest([experiment.classes, experiment.model])) not in roles:
                roles[model] = _roles(task)
            needs = make_strategy(experiment.strategy, experiment.strategy_options).needs
            check_model(experiment.strategy, needs, roles[model])
            data = digest([settings[key] for key in ("classes", "sites", "target", "export")])
            if data not in readable:
                _read_data(experiment, task)
                readable.add(data)
        except UserError as mistake:
            raise UserError(f"{design.name}: {mistake}") from None


def _roles(task: Task) -> dict[str, Role]:
    task = make_task(task.spec.model_copy(update={"assets": task.make_assets()}))
    with torch.random.fork_rng(devices=[]):
        return task.roles(task.build())


def _read_data(experiment: Experiment, task: Task) -> None:
    write_demo_data(experiment, task)
    target, reader = experiment.target, SiloReader(task)
    silos = [reader.silo(name, data, target.unlabelled) for name, data in experiment.sites.items()]
    task.check_counts(sum((Counter(silo.train.counts) for silo in silos), Counter()))
    if experiment.export == "best" and not any(silo.val for silo in silos):
        raise UserError(NO_VALIDATION)
    if target.test:
        task.read(target.test, target.rename)
