"""What every reader returns: a row an image, before any rule is applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
