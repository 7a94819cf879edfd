"""What a site holds: its own data, a part of a shared data set, or several sites' data pooled."""

from dataclasses import dataclass, replace
from typing import Any

from data.dataset import Dataset, Sample, SiteData, Source
from data.overlap import apart_from_training
from data.partition import Parts, Split, split_into_silos
from data.target import read_target
from fedsilo_core.errors import UserError
from models.task import Task


class Part(Split):
    """One silo of a partition."""

    name: str


class SiloData(SiteData):
    """`[sites.NAME]`, with the keys that partitions and baselines fill in."""

    part: Part | None = None
    pooled_with: "tuple[SiloData, ...] | None" = None
    """Others, whose training data this site has too. Such a site is not validated."""


@dataclass(frozen=True)
class Silo:
    """A site's indexed data."""

    name: str
    train: Dataset[Any]
    val: Dataset[Any] | None
    target: list[Sample]


class SiloReader:
    """Indexes the data that simulated sites share only once."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._partitions: dict[str, Parts] = {}
        self._targets: dict[str, list[Sample]] = {"": []}

    def silo(self, name: str, data: SiloData, target: Source | None = None) -> Silo:
        train, val = self._own(data)
        if data.pooled_with is not None:
            others = [
                sample for other in data.pooled_with for sample in self._own(other)[0].samples
            ]
            train, val = train.subset(train.samples + others), None
        train = replace(train, notes=train.notes + self._task.training_notes(train))
        key = target.model_dump_json() if target else ""
        if target and key not in self._targets:
            self._targets[key] = read_target(target).samples
        return Silo(name, train, val, self._targets[key])

    def parts(self, data: SiteData, split: Split) -> Parts:
        key = data.model_dump_json(include=set(SiteData.model_fields))
        key += split.model_dump_json(include=set(Split.model_fields))
        if key not in self._partitions:
            train = self._task.read(data.train, data.rename)
            val = self._task.read(data.val, data.rename) if data.val else None
            val = val and apart_from_training(val, train, data)
            self._partitions[key] = split_into_silos(train, val, split)
        return self._partitions[key]

    def _own(self, data: SiloData) -> tuple[Dataset[Any], Dataset[Any] | None]:
        if not data.part:
            train, val = self._task.read_site(data)
            return train, val and apart_from_training(val, train, data)
        parts = self.parts(data, data.part)
        if data.part.name not in parts:
            raise UserError(f"{data.train.path} no longer has a part '{data.part.name}'")
        return parts[data.part.name]
