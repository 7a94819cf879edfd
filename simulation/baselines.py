"""What a federation is measured against: each site alone, pooled data, and the oracle.

A baseline is a federation in which one site trains and all of them score, so its figures come
from the same validation and test data, in every round.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from fedsilo_core.errors import UserError
from models.registry import make_task
from server_app.experiment import Exchange, Experiment
from simulation.arms import OPTIONS, Design, shown

POOLED, ORACLE = "pooled", "oracle"
_ABOUT_FEDERATING = ("strategy", OPTIONS, "faults", "exchange")


def design_baselines(arms: Sequence[Design]) -> list[Design]:
    """One set for each combination of the varied keys that can change a baseline."""
    found: dict[str, Design] = {}
    for arm in arms:
        for name, experiment in _baselines(arm.experiment):
            ignored = _ABOUT_FEDERATING + ("adaptation",) * (name == ORACLE)
            settings = {k: v for k, v in arm.settings.items() if k.split(".")[0] not in ignored}
            found.setdefault(name + shown(settings), Design(settings, experiment, name))
    return list(found.values())


def _baselines(federated: Experiment) -> Iterator[tuple[str, Experiment]]:
    names = federated.training_sites
    for site in names:
        yield f"{site} alone", _trained_by(site, federated)

    first, *others = (federated.sites[site].dump() for site in names)
    yield POOLED, _centralised(POOLED, first | {"pooled-with": others}, federated)

    if labelled := federated.target.train:
        # Naming a `val`, which is never scored, keeps a task from holding some images out.
        data = {"train": labelled.dump(), "val": labelled.dump(), "pooled-with": []}
        oracle = _centralised(ORACLE, data | {"rename": federated.target.rename}, federated)
        yield ORACLE, _without_adaptation(oracle)


def _centralised(name: str, data: dict[str, Any], federated: Experiment) -> Experiment:
    """A further site, which takes as many steps as the federation's sites do together."""
    while name in map(str.casefold, federated.sites):
        name += "-data"
    count = len(federated.training_sites)
    changes = {"sites": {name: data}, "local-steps": federated.local_steps * count}
    if steps := federated.training.get("schedule-steps"):
        changes["training"] = {"schedule-steps": steps * count}
    return _trained_by(name, federated.changed(changes))


def _trained_by(site: str, experiment: Experiment) -> Experiment:
    plain = {"strategy": "fedavg", "strategy_options": {}, "exchange": Exchange()}
    alone = {"trainers": [site], "faults": {"quorum": None}, "report": {"cross-site": False}}
    return experiment.model_copy(update=plain).changed(alone | {"strategy-digest": None})


def _without_adaptation(experiment: Experiment) -> Experiment:
    """Unless the model's own settings need it."""
    supervised = experiment.changed({"adaptation": "none"})
    try:
        make_task(supervised.spec)
    except UserError:
        return experiment
    return supervised
