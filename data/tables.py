"""Reading a CSV table as people and spreadsheets save it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedsilo_core.errors import UserError
from fedsilo_core.files import read_text

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50
_NO_VALUE = frozenset({"na", "n/a", "#n/a", "nan", "null", "\\n", "-", "–", "—"})
Columns = Mapping[str, Sequence[str]]
"""Each wanted column's other spellings, the best first, in lower case and without separators."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]
    """By column, trimmed. An absent column and a cell like `N/A` are empty."""
    overflows: bool
    """Whether it has cells beyond the header's, as when a delimiter in a text is not quoted."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    """In lower case, trimmed, and with the wanted columns under their own names."""
    rows: list[Row]


def read_table(path: Path, columns: Columns) -> Table:
    """The header is the first row that names the first of `columns` and one of the others."""
    text = read_text(path)
    delimiter, start, header = _find_header(path, text, columns)
    sources = _sources(header, columns)
    for name in sources.values():
        if header.count(name) > 1:
            raise UserError(f"{path} has {header.count(name)} columns named '{name}'; keep one")
    rows = []
    for line, cells in _records(path, text, delimiter, start):
        if any(cells) and _names(cells) != header:
            named = dict(zip(header, cells, strict=False))
            values = {name: _value(named.get(name, "")) for name in (*columns, *header)}
            values |= {column: values[name] for column, name in sources.items()}
            rows.append(Row(line, values, overflows=any(cells[len(header) :])))
    renamed = {name: column for column, name in sources.items()}
    return Table([renamed.get(name, name) for name in header], rows)


def _sources(header: list[str], columns: Columns) -> dict[str, str]:
    """The header's name for each column that it has."""
    bare = {re.sub(r"[\W_]", "", name): name for name in header}
    bare |= {name: name for name in header}
    found = {c: [bare[s] for s in (c, *others) if s in bare] for c, others in columns.items()}
    return {column: names[0] for column, names in found.items() if names}


def _find_header(path: Path, text: str, columns: Columns) -> tuple[str, int, list[str]]:
    """The delimiter, the number of lines up to the header's end, and the header."""
    key, *others = columns
    lines = text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]
    for start, delimiter in itertools.product(range(len(lines)), _DELIMITERS):
        line = lines[start][: csv.field_size_limit()]
        names = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        if key in (found := _sources(names, columns)) and len(found) > 1:
            return delimiter, start + 1, names
    first = next((line.strip()[:120] for line in lines if line.strip()), "")
    raise UserError(
        f"{path}: found no header with the column '{key}' and one of {', '.join(others)}; "
        + (f"the file begins {first!r}" if first else "the file is empty")
    )


def _records(path: Path, text: str, delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """The records after `start` lines, each with the line on which it begins."""
    # Strict, or a quotation mark left open would swallow the rows after it without a word.
    lines = itertools.islice(io.StringIO(text), start, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a quoted cell does not end at a delimiter ({error}); "
            'close it, and write a quotation mark within it as ""'
        ) from None


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _value(cell: str) -> str:
    return "" if cell.lower() in _NO_VALUE else cell
