"""Checks an experiment for all that a run would refuse before its first round."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from fedsilo.checking.result import Check
from fedsilo.checking.survey import Survey, noting_refusal
from fedsilo_core.hardware import choose_device
from models.registry import make_task
from models.task import Task
from server_app.experiment import Experiment
from server_app.experiment_file import resolve
from server_app.opening import NO_VALIDATION, write_demo_data
from strategies.registry import check_model, make_strategy

_WHOLE_PARTITION = "partition"


def survey_experiment(values: dict[str, Any], file: Path) -> Check:
    experiment, task = Experiment.parse(values, folder=file.parent), None
    found = Check(experiment.task, synthetic=experiment.demo_data is not None)
    with noting_refusal(found):
        experiment = resolve(values, file)
        task = make_task(experiment.spec)
        write_demo_data(experiment, task)
        task = make_task(task.spec.model_copy(update={"assets": task.make_assets()}))
        choose_device(experiment.resources.device)
        _check_model(experiment, task)
    if found.synthetic and not task:  # so its data was not generated
        return found

    survey, target = Survey(found, task, experiment.classes), experiment.target
    earlier = len(found.refusals)
    for name, data in experiment.sites.items():
        survey.site(name, data)
    if experiment.partition:  # it could not be resolved into sites
        survey.site(_WHOLE_PARTITION, experiment.partition)
    if task and experiment.sites and len(found.refusals) == earlier:
        _check_federation(found, experiment, task)
    survey.target(target.unlabelled, target.test, target.rename)
    if target.train:
        survey.oracle(target.train, target.rename)
    return found


def _check_model(experiment: Experiment, task: Task) -> None:
    """A user's own file of weights is loaded, but nothing is downloaded."""
    with torch.random.fork_rng(devices=[]):
        roles = task.roles(task.build(initial="weights" in experiment.model))
    strategy = make_strategy(experiment.strategy, experiment.strategy_options)
    check_model(experiment.strategy, strategy.needs, roles)


def _check_federation(found: Check, experiment: Experiment, task: Task) -> None:
    sites = found.sites.values()
    if experiment.export == "best" and not any("val" in splits for splits in sites):
        found.refuse(NO_VALIDATION)
    counts: Counter[str] = Counter()
    for splits in sites:
        counts.update(splits["train"].dataset.counts)
    with noting_refusal(found):
        task.check_counts(counts)
