"""Finds, without starting a run, the mistakes that it would find when it opens."""

from collections.abc import Iterable

import torch

from client_app.silo import SiloReader
from fedsilo_core.digest import digest
from fedsilo_core.errors import UserError
from models.roles import Role
from models.task import Task
from server_app.experiment import Experiment
from server_app.opening import check_sites, task_with_assets, write_demo_data
from simulation.arms import Design
from strategies.registry import check_model, make_strategy


def check_arms(designs: Iterable[Design]) -> None:
    """Arms that share a model or data share the work of checking it."""
    models: dict[str, tuple[Task, dict[str, Role]]] = {}
    readable = set()
    for design in designs:
        experiment, settings = design.experiment, design.experiment.dump()
        model = digest([settings[key] for key in ("classes", "model")])
        data = digest([settings[key] for key in ("classes", "sites", "target", "export")])
        try:
            if model not in models:
                task = task_with_assets(experiment.spec)
                models[model] = task, build_roles(task)
            task, roles = models[model]
            check_strategy(experiment, roles)
            if data not in readable:
                _read_data(experiment, task)
                readable.add(data)
        except UserError as mistake:
            raise UserError(f"{design.name}: {mistake}") from None


def build_roles(task: Task) -> dict[str, Role]:
    """A user's own file of weights is loaded, but nothing is downloaded."""
    with torch.random.fork_rng(devices=[]):
        return task.roles(task.build(initial="weights" in task.spec.model))


def check_strategy(experiment: Experiment, roles: dict[str, Role]) -> None:
    needs = make_strategy(experiment.strategy, experiment.strategy_options).needs
    check_model(experiment.strategy, needs, roles)


def _read_data(experiment: Experiment, task: Task) -> None:
    write_demo_data(experiment, task)
    target, reader = experiment.target, SiloReader(task)
    silos = [reader.silo(name, data, target.unlabelled) for name, data in experiment.sites.items()]
    validates = any(silo.val for silo in silos)
    check_sites(experiment, task, (silo.train.counts for silo in silos), validates)
    if target.test:
        task.read(target.test, target.rename)
