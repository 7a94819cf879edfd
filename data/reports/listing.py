"""What every reader returns: a row an image, before any rule is applied."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from data.dataset import REPORT_COLUMNS
from data.tables import Row

UNKNOWN_VIEW = "unknown"
_EMPTY = dict.fromkeys(REPORT_COLUMNS, "")


@dataclass(frozen=True)
class Listing:
    rows: Iterable[Row]
    """Each has the cells `REPORT_COLUMNS`."""
    image_folders: Sequence[Path]
    """Where the format keeps its images, the likeliest first."""
    for_views: str = "fill in the column `view`"
    """What a user can do about unknown views."""


def row(origin: str, fault: str = "", /, **cells: str) -> Row:
    """The origin is empty where the fault already names it."""
    return Row(origin, _EMPTY | cells, fault)


def named(pattern: str, *folders: Path) -> list[Path]:
    """The folders' entries that match a lower-case pattern in any case, without hidden ones."""
    return [
        folder / name
        for folder in folders
        for name in names_in(folder)
        if fnmatchcase(name.lower(), pattern)
    ]


def names_in(folder: Path | str) -> list[str]:
    """Sorted, and none if there is no such folder to read."""
    try:
        return sorted(entry.name for entry in os.scandir(folder) if entry.name[0] != ".")
    except (OSError, ValueError):
        return []


def first_text(path: Path, encoding: str | None) -> str:
    """A file's start, only to recognise it by: its reader names whatever is wrong with it."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        start = file.read(2**14)
    return start.decode(encoding or "utf-8", "ignore").lstrip("\ufeff").replace("\0", "")
