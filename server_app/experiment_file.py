"""From a file or a demo's name, with overrides, to a checked and fully resolved experiment."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from client_app.silo import SiloReader
from data.partition import Partition, Split
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.files import check_format, naming_unreadable, read_toml
from fedsilo_core.settings import Typed
from models.registry import task_class, task_folders
from models.task import Task
from server_app.experiment import Experiment, merged
from server_app.masked_sites import uses_masks
from server_app.tensorboard_log import require_tensorboard
from strategies.base import Needs, Strategy
from strategies.registry import check_experiment, resolve_name, strategy_class, strategy_digest

DEMO = "demo-"


def load_experiment(name: str | Path, overrides: Mapping[str, Any], out: Path) -> Experiment:
    """`overrides` has dotted keys. A demo's data will lie in `out`; nothing is written yet."""
    values, file = read_values(name, overrides, out)
    if values.get("deployed-sites"):
        raise UserError(f"{file} is of a deployment, so it runs with --coordinator KIT")
    return resolve(values, file)


def load_deployed(
    name: str | Path, overrides: Mapping[str, Any], out: Path, enrolled: Mapping[str, str]
) -> Experiment:
    """On the sites that the file names, or else on all of `enrolled`, which has fingerprints.

    What the file says of a site's data is left out: only the site's own file says that.
    """
    values, file = read_values(name, overrides, out)
    if "partition" in values:
        raise UserError("[partition] makes simulated sites; real ones name their own data")
    named = values.pop("sites", None) or values.get("deployed-sites") or enrolled
    if not isinstance(named, Mapping):
        raise UserError("`sites` must hold a table for each site, such as [sites.north]")
    if not named:
        raise UserError("no site is enrolled yet; see `fedsilo enrol`")
    if strangers := named.keys() - enrolled.keys():
        raise UserError(
            f"the experiment names the site '{min(strangers)}', which is not enrolled; the "
            f"enrolled sites are: {', '.join(enrolled) or '(none)'}"
        )
    return resolve(values | {"deployed-sites": {site: enrolled[site] for site in named}}, file)


@naming_unreadable()
def read_values(
    name: str | Path, overrides: Mapping[str, Any], out: Path
) -> tuple[dict[str, Any], Path]:
    """The unchecked settings, and the path of their file."""
    path = Path(name).expanduser().absolute()
    demos = {DEMO + task: task for task in task_folders()}
    if str(name) in demos:
        task, folder = demos[str(name)], out / "demo-data"
        values = {"task": task, "demo-data": str(folder), **task_class(task).demo(folder)}
    elif path.is_file():
        values = read_toml(path)
    elif str(name).startswith(DEMO) and not path.suffix:
        raise UserError(unknown_name("demo", str(name), demos))
    else:
        raise UserError(f"there is no experiment file {path}; the demos are {', '.join(demos)}")
    return overridden(values, overrides), path


def overridden(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in overrides.items():
        values = merged(values, _nested(key.split("."), value))
    return values


def parse_override(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"expected KEY=VALUE, such as rounds=3, not '{text}'")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def parse_variation(text: str) -> tuple[str, list[Any]]:
    """`KEY=A,B`. A comma within a TOML list, table or quoted text does not end a value."""
    key, _, listed = text.partition("=")
    values, pending = [], ""
    for piece in listed.split(","):
        pending += piece
        _, value = parse_override(f"{key}={pending}")
        if value == pending.strip() and value.startswith(("[", "{", '"', "'")):
            pending += ","
        else:
            values.append(value)
            pending = ""
    if pending or "" in values:
        raise UserError(f"expected KEY=A,B, such as strategy=fedavg,fada, not '{text}'")
    return key.strip(), values


def _nested(keys: list[str], value: Any) -> Any:
    if keys:
        return {keys[0]: _nested(keys[1:], value)}
    if isinstance(value, dict):
        return {key: _nested([], inner) for key, inner in value.items()}
    return Typed(value) if isinstance(value, str | Path) else value


def _with_preset(values: dict[str, Any], file: Path) -> dict[str, Any]:
    given = Experiment.parse(values, folder=file.parent)
    check_format(given.format, file)
    presets = task_class(given.task).presets
    if given.preset not in presets:
        raise UserError(unknown_name("preset", given.preset, presets))
    return merged(dict(presets[given.preset]), values)


@naming_unreadable()
def strategy_name(values: dict[str, Any], file: Path) -> str:
    """The raw value still knows whether it was typed, and so where a relative path starts."""
    default = Experiment.model_fields["strategy"].default
    return resolve_name(_with_preset(values, file).get("strategy", default), file.parent)


@naming_unreadable()
def resolve(values: dict[str, Any], file: Path) -> Experiment:
    folder = file.parent
    given = Experiment.parse(_with_preset(values, file), folder=folder)
    kind = task_class(given.task)
    if given.partition:
        given.partition.refuse_unused_settings()

    adaptation = given.adaptation or (kind.adaptations[-1] if given.target.unlabelled else "none")
    if adaptation not in kind.adaptations:
        raise UserError(unknown_name(f"adaptation for {given.task}:", adaptation, kind.adaptations))
    if adaptation != "none" and not given.target.unlabelled:
        raise UserError(f"the adaptation '{adaptation}' needs images in `target.unlabelled`")

    model = kind.Model.parse(given.model, "model", folder)
    training = kind.Training.parse(given.training, "training", folder)
    strategy = strategy_class(name := strategy_name(values, file))
    options = strategy.Options.parse(
        {"weighting": kind.weighting} | given.strategy_options, "strategy-options", folder
    )
    experiment = given.changed(
        {
            "strategy": name,
            "strategy-digest": strategy_digest(name),
            "adaptation": adaptation,
            "model": model.dump(),
            "training": training.dump(),
            "strategy-options": options.dump(),
        }
    )
    task = kind(experiment.spec)
    paths = dict(_data_paths(experiment)) | {f"model.{k}": p for k, p in model.paths().items()}
    for key, path in paths.items():
        generated = experiment.demo_data and path.is_relative_to(experiment.demo_data)
        if not generated and not path.exists():
            raise UserError(f"`{key}` names {path}, which does not exist")
    if experiment.partition:
        sites = _sites_of(experiment.partition, task)
        experiment = experiment.changed({"sites": sites, "partition": None})
    needs = _needs(name, strategy, options)
    uses_masks(experiment, needs.single_updates)
    if experiment.deployed_sites and experiment.report.local_models:
        experiment = experiment.changed({"report": {"local-models": False}})  # no site has `test`
    check_experiment(
        experiment.strategy,
        needs,
        task,
        len(experiment.training_sites),
        has_target=experiment.target.unlabelled is not None,
    )
    if experiment.report.tensorboard:
        require_tensorboard()
    return experiment


def _needs(name: str, kind: type[Strategy], options: Strategy.Options) -> Needs:
    try:
        return kind(options).needs
    except UserError:
        raise
    except Exception as error:  # a user's own code
        raise UserError(
            f"cannot make the strategy '{name}' ({type(error).__name__}: {error}). An `__init__` "
            "of its own must take `options`, and call `super().__init__(options)`"
        ) from None


def _sites_of(partition: Partition, task: Task) -> dict[str, Any]:
    """The data is read here, since it decides which silos there are."""
    settings, split_keys = partition.dump(), {field.alias for field in Split.model_fields.values()}
    split = {key: value for key, value in settings.items() if key in split_keys}
    data = {key: value for key, value in settings.items() if key not in split_keys}
    names = SiloReader(task).parts(partition, partition)
    return {name: data | {"part": split | {"name": name}} for name in names}


def _data_paths(experiment: Experiment) -> Iterator[tuple[str, Path]]:
    tables = {f"sites.{name}": site for name, site in experiment.sites.items()}
    others = {"target": experiment.target, "partition": experiment.partition}
    for table, settings in (tables | others).items():
        for key, value in settings or ():
            if isinstance(path := getattr(value, "path", value), Path):
                yield f"{table}.{key}", path
            if images := getattr(value, "images", None):
                yield f"{table}.{key}.images", images
