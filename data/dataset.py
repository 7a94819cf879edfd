"""Where a site's data is, and the index that every reader makes of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import model_validator

from fedsilo_core.errors import UserError
from fedsilo_core.logs import log
from fedsilo_core.settings import Settings, UserPath

MAX_SKIPPED_SHARE = 0.1
RESERVED_NAME = "target"
"""No site may have it: results list the target beside the sites."""


class Source(Settings):
    """An annotation file or a folder: `"path"`, or `{ path = "…", format = "coco" }`."""

    path: UserPath
    format: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_plain_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


class SiteData(Settings):
    """The table `[sites.NAME]`."""

    train: Source
    val: Source | None = None
    rename: dict[str, str] = {}


@dataclass(frozen=True, eq=False)
class Sample:
    """One labelled image. Readers add the labels in a subclass."""

    path: Path
    group: str
    """Samples of one group, such as a patient, are never split between two sets."""
    attributes: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The cells of its row or entry, by lower-case name, for a partition by column."""

    def label_names(self) -> Sequence[str]:
        """The kinds of thing in the image, for a partition with label skew."""
        return ()


SampleT = TypeVar("SampleT", bound=Sample)


@dataclass
class Dataset(Generic[SampleT]):
    """An index in a fixed order. Images stay on disk.

    `problems` and `notes` may name files, so they stay at the site; `counts` may leave it.
    """

    samples: list[SampleT] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: int = 0
    recount: Callable[[list[SampleT]], dict[str, int]] = lambda samples: {"images": len(samples)}
    """The reader's `counts` for other samples of this kind."""

    def subset(self, samples: list[SampleT]) -> "Dataset[SampleT]":
        return Dataset(samples, self.recount(samples), recount=self.recount)

    def skip(self, problem: str) -> None:
        """Record a sample that cannot be used."""
        self.problems.append(problem)
        self.skipped += 1

    def report(self) -> None:
        """Log every problem, and warn of the first."""
        for problem in self.problems:
            log.debug("%s", problem)
        if self.problems:
            more = f" (and {len(self.problems) - 1} more problems)" * (len(self.problems) > 1)
            log.warning("%s%s", self.problems[0], more)
        for note in self.notes:
            log.warning("%s", note)

    def require_usable(self, path: Path) -> None:
        """Refuse data that is empty, or so damaged that skipping would hide a mistake."""
        total = len(self.samples) + self.skipped
        if self.skipped > MAX_SKIPPED_SHARE * total:
            raise UserError(
                f"{path}: {self.skipped} of {total} samples cannot be used, more than "
                f"{MAX_SKIPPED_SHARE:.0%}. The first problem: {self.problems[0]}"
            )
        if not self.samples:
            raise UserError(f"{path} holds no images")
