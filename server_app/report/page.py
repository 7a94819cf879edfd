"""The page's building blocks, and their HTML. All text is escaped, and nothing is fetched."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from fedsilo_core.files import write_atomically
from server_app.report.charts import Chart, Scatter
from server_app.report.template import PAGE


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""
    """A class of the style sheet."""
    shade: float | None = None
    """From 0 to 1."""
    link: str = ""


@dataclass(frozen=True)
class Table:
    kind = "table"
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    words: Sequence[int] = (0,)
    """The columns that hold words, not figures."""

    def __bool__(self) -> bool:
        return bool(self.rows) and len(self.header) > 1


@dataclass(frozen=True)
class Picture:
    kind = "picture"
    title: str
    jpeg: str
    """In Base64."""


Block = Table | Chart | Scatter | Picture


class Section:
    def __init__(
        self,
        title: str,
        note: str,
        blocks: Iterable[Block],
        empty: str = "",
        footnotes: Sequence[str] = (),
    ) -> None:
        """Without any block to show it says `empty`, or else is left out."""
        self.title, self.footnotes = title, footnotes
        self.blocks = [block for block in blocks if block]
        self.note = note if self.blocks else empty


@dataclass(frozen=True)
class Page:
    title: str
    facts: str
    answer: str
    warnings: Sequence[str]
    sections: Sequence[Section]

    def save(self, path: Path) -> None:
        write_atomically(path, _template().render(page=self).encode(errors="replace"))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(PAGE)
