"""An experiment's settings."""

from typing import Any, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from client_app.members import check_site_names
from client_app.messages import Bits
from client_app.silo import SiloData
from data.dataset import RESERVED_NAME, Source
from data.partition import Partition
from fedsilo_core.files import FORMAT
from fedsilo_core.hardware import DeviceChoice
from fedsilo_core.settings import Count, Positive, Settings, UserPath, Whole
from models.task import TaskSpec

TARGET = RESERVED_NAME
MOST_SITES_CROSS_SCORED = 8  # N sites cost as much as N further rounds of scoring


class Target(Settings):
    """The domain that the model is for. Its labels are for reporting only."""

    unlabelled: Source | None = None
    test: Source | None = None
    train: Source | None = None
    """For the oracle of a comparison only."""
    rename: dict[str, str] = {}


class Resources(Settings):
    """Overrides of the resource plan."""

    device: DeviceChoice = "auto"
    clients: Count | None = None
    """How many sites train at once; in a comparison, of all its runs together."""
    cpus_per_client: Count | None = None
    """Threads. A run keeps its first number, because sums depend on it."""


class Faults(Settings):
    quorum: Count | None = None
    """The sound replies that a round needs; by default, from more than half of the sites."""
    retries: Whole = 2
    """Further tries of a round that is below the quorum."""
    deadline: Positive | None = None
    """Seconds to wait for a reply; by default it follows from the times seen."""
    patience: Positive = 600.0
    """Seconds to wait for a deployed site that is not connected, if the others can go on."""
    checkpoints: Count = Field(2, ge=2)


class Exchange(Settings):
    """How updates travel."""

    masking: StrictBool | None = None
    """Secure aggregation; by default in a deployment, where the sites and the strategy allow."""
    bits: Bits = 32


class Report(Settings):
    """What is measured for the report. None of it changes the trained model."""

    score_every: Count = 1
    """Rounds from one scoring to the next. The last round is always scored."""
    local_models: StrictBool = False
    """Score every site's student and teacher on `target.test` after each round."""
    cross_site: StrictBool | None = None
    """Score each site's last model on every site's data; by default, for a few simulated sites."""
    samples: Whole = 2
    """Pictures of predictions for the target and for each of the first sites."""
    tensorboard: StrictBool = False


class Experiment(Settings):
    format: Count = FORMAT
    task: str
    preset: str = "small"
    strategy: str = "fedavg"
    strategy_digest: str | None = None
    """Of the code of a user's own strategy. Resolving fills it in."""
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
    sites: dict[str, SiloData] = {}
    partition: Partition | None = None
    """Instead of `sites`, which take its place once the experiment is resolved."""
    deployed_sites: dict[str, str] = {}
    """In a deployment, instead of `sites`: their keys' fingerprints. Resolving fills it in."""
    trainers: tuple[str, ...] | None = None
    """For baselines: only these sites train, and the others just score."""
    target: Target = Target()
    model: dict[str, Any] = {}
    training: dict[str, Any] = {}
    strategy_options: dict[str, Any] = {}
    resources: Resources = Resources()
    exchange: Exchange = Exchange()
    faults: Faults = Faults()
    report: Report = Report()

    @field_validator("sites")
    @classmethod
    def _names_suit_folders(cls, sites: dict[str, SiloData]) -> dict[str, SiloData]:
        check_site_names(sites)
        return dict(sorted(sites.items()))

    @model_validator(mode="after")
    def _has_enough_sites(self) -> Self:
        if self.sites and self.partition:
            raise ValueError("give either [sites.NAME] or [partition], not both")
        if not self.site_names and not self.partition:
            raise ValueError("name at least one site, as [sites.NAME], or give a [partition]")
        if strangers := set(self.trainers or ()) - set(self.site_names):
            raise ValueError(f"`trainers` names '{min(strangers)}', which is not a site")
        if self.site_names and self.quorum > (count := len(self.training_sites)):
            raise ValueError(f"`faults.quorum` exceeds the number of sites, {count}")
        return self

    @property
    def site_names(self) -> list[str]:
        return sorted(self.deployed_sites or self.sites)

    @property
    def training_sites(self) -> list[str]:
        return [name for name in self.site_names if not self.trainers or name in self.trainers]

    @property
    def scores_across_sites(self) -> bool:
        affordable = 1 < len(self.training_sites) <= MOST_SITES_CROSS_SCORED
        affordable &= not self.deployed_sites  # real sites would have to show their own models
        return affordable if self.report.cross_site is None else self.report.cross_site

    def scores_round(self, number: int) -> bool:
        is_needed = number == self.rounds or self.export == "best"
        return is_needed or number % self.report.score_every == 0

    @property
    def quorum(self) -> int:
        return self.faults.quorum or len(self.training_sites) // 2 + 1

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
