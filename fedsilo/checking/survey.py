"""Indexes data by a run's own code, so that it is refused for the same reasons.

A run stops at its first refusal. A survey notes it, and reads that data again leniently, so that
the user learns of every problem at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from client_app.silo import SiloData, SiloReader
from data.boxes.formats import read_boxes
from data.dataset import RESERVED_NAME, Dataset, SiteData, Source
from data.overlap import apart_from_training
from data.reports import read_reports
from data.target import read_target
from fedsilo.checking.result import Check, CheckedSet
from fedsilo_core.errors import UserError
from models import captioner, detector
from models.task import Task


@contextmanager
def noting_refusal(found: Check, place: str = "") -> Iterator[None]:
    try:
        yield
    except UserError as refusal:
        found.refuse(f"{place}: {refusal}" if place else str(refusal))


class Survey:
    def __init__(self, found: Check, task: Task | None, classes: Sequence[str] = ()) -> None:
        """Without a `task`, the settings are refused already, and all reading is lenient."""
        self._found, self._task, self._classes = found, task, classes
        self._reader = task and SiloReader(task)

    def site(self, name: str, data: SiteData) -> None:
        train, val = self._as_in_a_run(name, data) or self._despite_refusal(name, data)
        self._found.sets.append(CheckedSet(name, "train", data.train.path, train))
        if val:
            self._found.sets.append(CheckedSet(name, "val", (data.val or data.train).path, val))

    def target(
        self, unlabelled: Source | None, test: Source | None, rename: dict[str, str]
    ) -> None:
        if unlabelled:
            images = self._unlabelled(unlabelled)
            self._found.sets.append(
                CheckedSet(RESERVED_NAME, "unlabelled", unlabelled.path, images)
            )
        if test:
            labelled = self._labelled(RESERVED_NAME, test, rename)
            self._found.sets.append(CheckedSet(RESERVED_NAME, "test", test.path, labelled))

    def oracle(self, train: Source, rename: dict[str, str]) -> None:
        """A run does not read this data, so nothing in it is a refusal."""
        labelled = self._lenient(train, rename)
        self._found.sets.append(CheckedSet(RESERVED_NAME, "train", train.path, labelled))

    def _as_in_a_run(
        self, name: str, data: SiteData
    ) -> tuple[Dataset[Any], Dataset[Any] | None] | None:
        with noting_refusal(self._found, f"site {name}"):
            if self._reader and isinstance(data, SiloData):
                silo = self._reader.silo(name, data)
                return silo.train, silo.val
        return None

    def _despite_refusal(
        self, name: str, data: SiteData
    ) -> tuple[Dataset[Any], Dataset[Any] | None]:
        train = self._labelled(f"site {name}", data.train, data.rename)
        if not data.val:
            return train, None
        val = self._labelled(f"site {name}", data.val, data.rename)
        return train, apart_from_training(val, train, data, strict=False)

    def _labelled(self, place: str, source: Source, rename: Mapping[str, str]) -> Dataset[Any]:
        with noting_refusal(self._found, place):
            if self._task:
                return self._task.read(source, rename)
        return self._lenient(source, rename)

    def _unlabelled(self, source: Source) -> Dataset[Any]:
        with noting_refusal(self._found, RESERVED_NAME):
            if self._task:
                return read_target(source)
        return _leniently(lambda: read_target(source, strict=False))

    def _lenient(self, source: Source, rename: Mapping[str, str]) -> Dataset[Any]:
        readers: dict[str | None, Callable[[], Dataset[Any]]] = {
            detector.TASK_NAME: lambda: read_boxes(source, self._classes, rename, strict=False),
            captioner.TASK_NAME: lambda: read_reports(source, strict=False),
        }
        return _leniently(readers.get(self._found.task, Dataset))


def _leniently(read: Callable[[], Dataset[Any]]) -> Dataset[Any]:
    try:
        return read()
    except UserError as problem:
        return Dataset(problems=[str(problem)])
