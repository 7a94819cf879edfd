"""Where a site's data is, and the index that every reader makes of it."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from pydantic import (
    SerializerFunctionWrapHandler,
    StrictBool,
    StrictInt,
    field_validator,
    model_serializer,
    model_validator,
)

from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.logs import log
from fedsilo_core.settings import Settings, UserPath

MAX_SKIPPED_SHARE = 0.1
MISSING = "the image is missing"
RESERVED_NAME = "target"
"""No site may have it: results list the target beside the sites."""
REPORT_COLUMNS = ("image", "report", "findings", "impression", "patient", "study", "view", "normal")
TRUTHS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), False),
}
Wanted = StrictBool | StrictInt | str


class Source(Settings):
    """An annotation file or a folder: `"path"`, or `{ path = "…", format = "coco" }`."""

    path: UserPath
    format: str | None = None
    images: UserPath | None = None
    """The folder of the images, if it is not where the format has it."""
    encoding: str | None = None
    """Of the text files, if they are not UTF-8."""
    where: dict[str, Wanted | tuple[Wanted, ...]] = {}
    """Keeps the samples whose attribute or column has this value, or one of these."""
    columns: dict[str, str] = {}
    """A table's own name for each of `REPORT_COLUMNS`, where it has an unusual one."""
    section: Literal["both", "findings", "impression", "whole"] | None = None
    """The part of each report to learn; by default the findings and then the impression."""

    @model_validator(mode="before")
    @classmethod
    def _from_plain_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @field_validator("format", "section", mode="before")
    @classmethod
    def _in_lower_case(cls, name: Any) -> Any:
        return name.lower() if isinstance(name, str) else name

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, name: str | None) -> str | None:
        try:
            if name is not None:
                "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError(
                f"unknown encoding '{name}'; usual ones are utf-8, utf-16, cp1252 and cp949"
            ) from None
        return name

    @field_validator("where", mode="before")
    @classmethod
    def _has_plain_values(cls, where: Any) -> Any:
        for name, wanted in where.items() if isinstance(where, dict) else ():
            if not (values := each(wanted)) or not all(isinstance(v, str | int) for v in values):
                raise ValueError(
                    f"'{name}' should be text, a whole number, true or false, or a list of these, "
                    f"not {wanted!r}"
                )
        return where

    @field_validator("columns")
    @classmethod
    def _names_known_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        for name in columns:
            if name not in REPORT_COLUMNS:
                raise ValueError(unknown_name("column", name, REPORT_COLUMNS))
        return columns

    @model_serializer(mode="wrap")
    def _without_empty_tables(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value != {}}


def each(wanted: Any) -> Sequence[Any]:
    """The values that an entry of `where` admits."""
    return wanted if isinstance(wanted, list | tuple) else (wanted,)


@lru_cache(maxsize=4096)
def folded(text: str) -> str:
    """For comparing values: without case, spare spaces, or the ways to compose one letter."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@lru_cache(maxsize=4096)
def bare(name: str) -> str:
    """For comparing names of columns: `Patient ID` and `patient_id` are both `patientid`."""
    return re.sub(r"[\W_]", "", folded(name))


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
    origin: str = field(default="", kw_only=True)
    """The file and line that list it, where the reader knows them."""

    def label_names(self) -> Sequence[str]:
        """The kinds of thing in the image, for a partition with label skew."""
        return ()


SampleT = TypeVar("SampleT", bound=Sample)


@dataclass
class Dataset(Generic[SampleT]):
    """An index in a fixed order. Images stay on disk.

    `problems`, `omissions` and `notes` may name files, so they stay at the site; `counts` may
    leave it.
    """

    samples: list[SampleT] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: int = 0
    recount: Callable[[list[SampleT]], dict[str, int]] = lambda samples: {"images": len(samples)}
    """The reader's `counts` for other samples of this kind."""
    omissions: list[str] = field(default_factory=list)
    """Empty reports, duplicates and the like, with file and line: counted, but not as damage."""

    @property
    def patients(self) -> int:
        """Where the data names no patient, each study or image counts as one."""
        return len({sample.group for sample in self.samples})

    def subset(self, samples: list[SampleT]) -> "Dataset[SampleT]":
        return Dataset(samples, self.recount(samples), recount=self.recount)

    def skip(self, problem: str) -> None:
        """Record a sample that cannot be used."""
        self.problems.append(problem)
        self.skipped += 1

    def report(self) -> None:
        """Log every problem, and warn of the first."""
        for problem in (*self.problems, *self.omissions):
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
            all_missing = not self.samples and MISSING in self.problems[0]
            advice = ". If the images lie elsewhere, give their folder as `images`" * all_missing
            raise UserError(
                f"{path}: {self.skipped} of {total} samples cannot be used, more than "
                f"{MAX_SKIPPED_SHARE:.0%}. The first problem: {self.problems[0]}{advice}"
            )
        if not self.samples:
            raise UserError(f"{path} holds no images")
