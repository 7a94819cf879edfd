"""An experiment's settings."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from data.dataset import SiteData, Source
from fedsilo_core.files import FORMAT
from fedsilo_core.hardware import DeviceChoice
from fedsilo_core.settings import Count, Positive, Settings, UserPath, Whole
from models.task import TaskSpec

TARGET = "target"


class Target(Settings):
    """The domain that the model is for. Its labels are for reporting only."""

    unlabelled: UserPath | None = None
    test: Source | None = None
    train: Source | None = None
    """For the oracle of a comparison only."""
    rename: dict[str, str] = {}


class Resources(Settings):
    """Overrides of the resource plan."""

    device: DeviceChoice = "auto"
    clients: Count | None = None
    """How many sites train at once."""
    cpus_per_client: Count | None = None
    """Threads. A run keeps its first number, because sums depend on it."""


class Faults(Settings):
    quorum: Count | None = None
    """The sound replies that a round needs; by default, from more than half of the sites."""
    retries: Whole = 2
    """Further tries of a round that is below the quorum."""
    deadline: Positive | None = None
    """Seconds to wait for a reply; by default it follows from the times seen."""
    checkpoints: Count = Field(2, ge=2)


class Experiment(Settings):
    format: Count = FORMAT
    task: str
    preset: str = "small"
    strategy: str = "fedavg"
    adaptation: str = ""
    rounds: Count = 1
    local_steps: Count = 1
    batch_size: Count = 1
    seed: Whole = 0
    classes: tuple[str, ...] = ()
    export: Literal["last", "best"] = "last"
    """Which round's model becomes `model/`; the best is by the sites' validation."""
    demo_data: UserPath | None = None
    """Where a built-in demo's synthetic data is generated."""
    sites: dict[str, SiteData]
    target: Target = Target()
    model: dict[str, Any] = {}
    training: dict[str, Any] = {}
    strategy_options: dict[str, Any] = {}
    resources: Resources = Resources()
    faults: Faults = Faults()

    @field_validator("sites")
    @classmethod
    def _names_suit_folders(cls, sites: dict[str, SiteData]) -> dict[str, SiteData]:
        if not sites:
            raise ValueError("name at least one site, as [sites.NAME]")
        for name in sites:
            if not re.fullmatch(r"\w[\w .-]{0,63}", name) or name.casefold() == TARGET:
                raise ValueError(
                    f"a site cannot be called '{name}': use up to 64 letters, digits, spaces, "
                    f"dots and hyphens, and not the word '{TARGET}'"
                )
        if len({name.casefold() for name in sites}) < len(sites):
            raise ValueError("two names differ only in case")
        return dict(sorted(sites.items()))

    @model_validator(mode="after")
    def _quorum_is_possible(self) -> Self:
        if self.quorum > len(self.sites):
            raise ValueError(f"`faults.quorum` exceeds the number of sites, {len(self.sites)}")
        return self

    @property
    def quorum(self) -> int:
        return self.faults.quorum or len(self.sites) // 2 + 1

    @property
    def spec(self) -> TaskSpec:
        return TaskSpec(
            task=self.task,
            classes=self.classes,
            adaptation=self.adaptation,
            model=self.model,
            training=self.training,
        )

    def changed(self, changes: dict[str, Any]) -> "Experiment":
        return Experiment.parse(merged(self.dump(), changes))


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Tables merge; anything else in `over` replaces."""
    result = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result
