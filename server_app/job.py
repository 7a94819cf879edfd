"""What sites are told of an experiment."""

from typing import Any

from client_app.messages import Job
from fedsilo_core.digest import files_digest
from models.task import TaskSpec
from server_app.experiment import Experiment
from strategies.base import Strategy
from strategies.registry import BUILT_IN, strategy_class


def make_job(experiment: Experiment, spec: TaskSpec, strategy: Strategy, *, masked: bool) -> Job:
    job = Job(
        spec=spec,
        strategy=experiment.strategy,
        strategy_options=experiment.strategy_options,
        seed=experiment.seed,
        batch_size=experiment.batch_size,
        local_steps=experiment.local_steps,
        trainers=tuple(experiment.training_sites),
        quorum=experiment.quorum,
        masked=masked,
        bits=experiment.exchange.bits,
        own_models=experiment.scores_across_sites,
    )
    if not experiment.deployed_sites:
        return job
    job = job.model_copy(update=_site_half(experiment, type(strategy)))
    target = None
    if experiment.adaptation != "none" or _site_needs_target(strategy):
        target = files_digest(sample.path for sample in strategy.work.target)
    peers = {site: experiment.deployed_sites[site] for site in job.trainers}
    return job.model_copy(update={"peers": peers, "target": target})


def _site_half(experiment: Experiment, kind: type[Strategy]) -> dict[str, Any]:
    """A user's strategy goes by the built-in one whose site half it has, or else by its digest."""
    if not experiment.strategy_digest:
        return {}
    for name in BUILT_IN:
        if (built_in := strategy_class(name)).Site is kind.Site:
            known = {field.alias for field in built_in.Options.model_fields.values()}
            options = {k: v for k, v in experiment.strategy_options.items() if k in known}
            return {"strategy": name, "strategy_options": options}
    name = experiment.strategy.rpartition(":")[2]
    return {"strategy": name, "strategy_digest": experiment.strategy_digest}


def _site_needs_target(strategy: Strategy) -> bool:
    """A strategy without a site half uses the target on the server alone."""
    has_half = strategy.Site is not Strategy.Site
    return has_half and (strategy.needs.target or strategy.Site.wants_target)
