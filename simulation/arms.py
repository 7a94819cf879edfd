"""The arms of a comparison: every combination of the varied settings."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsilo_core.digest import digest
from fedsilo_core.errors import UserError, unknown_name
from server_app.experiment import Experiment
from server_app.experiment_file import read_values, resolve, strategy_name
from strategies.registry import strategy_class

OPTIONS = "strategy-options"
_LONGEST_FOLDER_NAME = 80


@dataclass(frozen=True)
class Design:
    """An arm before it has run."""

    settings: Mapping[str, Any]
    """The varied keys that matter to it."""
    experiment: Experiment
    baseline: str = ""

    @property
    def name(self) -> str:
        parts = [
            shown(value) if key == "strategy" else f"{key.rpartition('.')[2]}={shown(value)}"
            for key, value in self.settings.items()
        ]
        if len({key.rpartition(".")[2] for key in self.settings}) < len(parts):
            parts = [f"{key}={shown(value)}" for key, value in self.settings.items()]
        return ", ".join(filter(None, [self.baseline, *parts])) or self.experiment.strategy

    @property
    def folder_name(self) -> str:
        """Depends on this arm alone, so that a rerun with more arms finds it again."""
        pairs = sorted(f"{key}={shown(value)}" for key, value in self.settings.items())
        exact = ",".join(filter(None, [self.baseline.replace(" ", "-"), *pairs])) or "default"
        safe = re.sub(r"[^a-z0-9=,._-]+", "_", exact.lower())[:_LONGEST_FOLDER_NAME]
        return safe if safe == exact else f"{safe}-{digest([self.baseline, pairs])[:8]}"


def shown(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)


def design_arms(
    experiment: str | Path,
    vary: Mapping[str, Sequence[Any]],
    overrides: Mapping[str, Any],
    out: Path,
) -> list[Design]:
    """An option goes to the strategies that know it. Arms that then coincide are one arm."""
    _check_keys(vary, overrides)
    drafts = []
    for combination in itertools.product(*vary.values()):
        settings = dict(zip(vary, combination, strict=True))
        values, file = read_values(experiment, {**overrides, **settings}, out)
        fields = strategy_class(strategy_name(values, file)).Options.model_fields
        drafts.append((settings, values, {field.alias for field in fields.values()}))
    known_to_any = set().union(*(known for *_, known in drafts))

    designs: list[Design] = []
    for settings, values, known in drafts:
        if unknown := values.get(OPTIONS, {}).keys() - known_to_any:
            names = (f"{OPTIONS}.{key}" for key in known_to_any)
            raise UserError(unknown_name("setting", f"{OPTIONS}.{min(unknown)}", names))
        foreign = known_to_any - known
        options = {k: v for k, v in values.get(OPTIONS, {}).items() if k not in foreign}
        unused = {f"{OPTIONS}.{key}" for key in foreign}
        own = {key: value for key, value in settings.items() if key not in unused}
        if not any(shown(own) == shown(design.settings) for design in designs):
            designs.append(Design(own, resolve(values | {OPTIONS: options}, file)))
    if len({design.experiment.task for design in designs}) > 1:
        raise UserError("the scores of different tasks cannot be compared; do not vary `task`")
    return designs


def _check_keys(vary: Mapping[str, Sequence[Any]], overrides: Mapping[str, Any]) -> None:
    for key, values in vary.items():
        if key == "seed":
            raise UserError("use --seeds to vary the seed; the first is the experiment's `seed`")
        if key in overrides:
            raise UserError(f"`{key}` is both set and varied; keep one")
        if isinstance(values, str) or not values:
            raise UserError(f"`{key}` needs a list of values to vary, not {values!r}")
        if len(set(map(shown, values))) < len(values):
            raise UserError(f"`{key}` is given the same value twice")
