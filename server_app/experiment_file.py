"""From a file or a demo's name, with overrides, to a checked and fully resolved experiment."""

import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.files import check_format, read_toml
from fedsilo_core.settings import Typed
from models.registry import task_class, task_folders
from server_app.experiment import Experiment, merged
from strategies.registry import check_experiment, resolve_name, strategy_class

DEMO = "demo-"


def load_experiment(name: str | Path, overrides: Mapping[str, Any], out: Path) -> Experiment:
    """`overrides` has dotted keys. A demo's data will lie in `out`; nothing is written yet."""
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
    for key, value in overrides.items():
        values = merged(values, _nested(key.split("."), value))
    experiment = _resolve(values, path.parent)
    check_format(experiment.format, path)
    return experiment


def parse_override(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"expected KEY=VALUE, such as rounds=3, not '{text}'")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value.strip()


def _nested(keys: list[str], value: Any) -> Any:
    if keys:
        return {keys[0]: _nested(keys[1:], value)}
    if isinstance(value, dict):
        return {key: _nested([], inner) for key, inner in value.items()}
    return Typed(value) if isinstance(value, str | Path) else value


def _resolve(values: dict[str, Any], folder: Path) -> Experiment:
    given = Experiment.parse(values, folder=folder)
    kind = task_class(given.task)
    if given.preset not in kind.presets:
        raise UserError(unknown_name("preset", given.preset, kind.presets))
    given = Experiment.parse(merged(dict(kind.presets[given.preset]), values), folder=folder)

    adaptation = given.adaptation or (kind.adaptations[-1] if given.target.unlabelled else "none")
    if adaptation not in kind.adaptations:
        raise UserError(unknown_name(f"adaptation for {given.task}:", adaptation, kind.adaptations))
    if adaptation != "none" and not given.target.unlabelled:
        raise UserError(f"the adaptation '{adaptation}' needs images in `target.unlabelled`")

    model = kind.Model.parse(given.model, "model", folder)
    training = kind.Training.parse(given.training, "training", folder)
    # The raw value still knows whether it was typed, and so where a relative path starts.
    strategy_name = resolve_name(values.get("strategy", given.strategy), folder)
    strategy = strategy_class(strategy_name)
    options = strategy.Options.parse(
        {"weighting": kind.weighting} | given.strategy_options, "strategy-options", folder
    )
    experiment = given.changed(
        {
            "strategy": strategy_name,
            "adaptation": adaptation,
            "model": model.dump(),
            "training": training.dump(),
            "strategy-options": options.dump(),
        }
    )
    check_experiment(
        experiment.strategy,
        strategy(options).needs,
        kind(experiment.spec),
        len(experiment.sites),
        has_target=experiment.target.unlabelled is not None,
    )
    paths = dict(_data_paths(experiment)) | {f"model.{k}": p for k, p in model.paths().items()}
    for key, path in paths.items():
        generated = experiment.demo_data and path.is_relative_to(experiment.demo_data)
        if not generated and not path.exists():
            raise UserError(f"`{key}` names {path}, which does not exist")
    return experiment


def _data_paths(experiment: Experiment) -> Iterator[tuple[str, Path]]:
    tables = {f"sites.{name}": site for name, site in experiment.sites.items()}
    for table, settings in (tables | {"target": experiment.target}).items():
        for key, value in settings:
            if isinstance(path := getattr(value, "path", value), Path):
                yield f"{table}.{key}", path
