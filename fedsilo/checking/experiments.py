"""Checks an experiment for all that a run would refuse before its first round."""

from pathlib import Path
from typing import Any

from fedsilo.checking.result import Check
from fedsilo.checking.survey import Survey, noting_refusal
from fedsilo_core.hardware import choose_device
from models.registry import make_task
from server_app.experiment import Experiment
from server_app.experiment_file import resolve
from server_app.opening import check_sites, task_with_assets, write_demo_data
from simulation.preflight import build_roles, check_strategy

_WHOLE_PARTITION = "partition"


def survey_experiment(values: dict[str, Any], file: Path) -> Check:
    experiment, task = Experiment.parse(values, folder=file.parent), None
    found = Check(experiment.task, synthetic=experiment.demo_data is not None)
    with noting_refusal(found):
        experiment = resolve(values, file)
        task = make_task(experiment.spec)
        write_demo_data(experiment, task)
        task = task_with_assets(experiment.spec)
        choose_device(experiment.resources.device)
        check_strategy(experiment, build_roles(task))
    if found.synthetic and not task:  # so its data was not generated
        return found

    survey, target = Survey(found, task, experiment.classes), experiment.target
    earlier = len(found.refusals)
    for name, data in experiment.sites.items():
        survey.site(name, data)
    if experiment.partition:  # it could not be resolved into sites
        survey.site(_WHOLE_PARTITION, experiment.partition)
    if task and experiment.sites and len(found.refusals) == earlier:
        sites = found.sites.values()
        counts = (splits["train"].dataset.counts for splits in sites)
        with noting_refusal(found):
            check_sites(experiment, task, counts, any("val" in splits for splits in sites))
    survey.target(target.unlabelled, target.test, target.rename)
    if target.train:
        survey.oracle(target.train, target.rename)
    return found
