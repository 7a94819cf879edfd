"""Finds a strategy by name, and refuses a pairing that cannot work."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path

from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.settings import Typed
from models.roles import Role
from models.task import Task
from strategies.base import Needs, Strategy
from strategies.custom import load_custom, source_digest

BUILT_IN = {
    "fedavg": "strategies.fedavg:FedAvg",
    "fada": "strategies.fada.strategy:Fada",
    "distill": "strategies.distill:Distill",
    "fedsgd": "strategies.fedsgd:FedSgd",
    "fedprox": "strategies.fedprox:FedProx",
    "fedavgm": "strategies.fedopt:FedAvgM",
    "fedadam": "strategies.fedopt:FedAdam",
    "fedyogi": "strategies.fedopt:FedYogi",
    "scaffold": "strategies.scaffold:Scaffold",
    "fedbn": "strategies.fedbn:FedBn",
    "fedma": "strategies.fedma:FedMa",
    "feddg": "strategies.feddg:FedDg",
    "median": "strategies.median:Median",
    "trimmed-mean": "strategies.median:TrimmedMean",
    "krum": "strategies.krum:Krum",
}


def resolve_name(name: str, folder: Path) -> str:
    """A name that means the same in any working directory. `folder` holds the experiment file."""
    source, colon, kind = name.rpartition(":")
    if not colon:
        return str(name)
    folders = [Path(), folder] if isinstance(name, Typed) else [folder, Path()]
    if source.endswith(".py"):
        file = folders[0] / Path(source.replace("\\", "/")).expanduser()
        return f"{file.resolve()}:{kind}"
    stem = source.replace(".", "/")
    files = (base / f"{stem}{end}" for base in folders for end in (".py", "/__init__.py"))
    return next((f"{file.resolve()}:{kind}" for file in files if file.is_file()), str(name))


def strategy_class(name: str) -> type[Strategy]:
    source, colon, kind = name.rpartition(":")
    if colon:
        return load_custom(source, kind)
    if name.endswith(".py"):
        raise UserError(f"name the strategy's class too, as in '{name}:MyRule'")
    if name not in BUILT_IN:
        raise UserError(unknown_name("strategy", name, BUILT_IN))
    strategy: type[Strategy] = pkgutil.resolve_name(BUILT_IN[name])
    return strategy


def make_strategy(name: str, options: Mapping[str, object]) -> Strategy:
    kind = strategy_class(name)
    return kind(kind.Options.parse(options))


def strategy_digest(name: str) -> str | None:
    """Of a user's own code, so that a run notices an edit."""
    source, colon, _ = name.rpartition(":")
    return source_digest(source) if colon else None


def check_experiment(name: str, needs: Needs, task: Task, sites: int, has_target: bool) -> None:
    if needs.target and not has_target:
        raise UserError(f"the strategy '{name}' needs unlabelled images in `target.unlabelled`")
    if sites < needs.sites:
        raise UserError(f"the strategy '{name}' needs at least {needs.sites} sites, not {sites}")
    if needs.protocol and not isinstance(task, needs.protocol):
        wanted = (needs.protocol.__doc__ or needs.protocol.__name__).splitlines()[0]
        raise UserError(f"the strategy '{name}' cannot do {task.spec.task}. It needs: {wanted}")


def check_model(name: str, needs: Needs, roles: Mapping[str, Role]) -> None:
    if needs.norm_layers and not {Role.NORM, Role.STATISTIC} & set(roles.values()):
        raise UserError(
            f"the strategy '{name}' needs BatchNorm layers that train; here none does. Choose a "
            "`model.backbone` that has them, such as 'resnet18', and `model.live-statistics = true`"
        )
