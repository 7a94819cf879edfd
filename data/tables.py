"""Reading a table as people, databases and spreadsheets save it: CSV, TSV, JSON Lines, xlsx."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data.archives import gunzip
from data.dataset import Source, bare
from data.workbooks import sheet_rows, visible_sheets
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.files import MIB, decode, parse_json, read_text

MAX_TABLE_BYTES = 1024 * MIB
MAX_COLUMNS = 1000
_MAX_TITLE_ROWS = 50
_DELIMITERS = ",;\t|"
_KINDS = {
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv"},
    **{".jsonl": "jsonl", ".ndjson": "jsonl", ".xlsx": "xlsx", ".xlsm": "xlsx"},
}
_NO_VALUE = frozenset(
    {"na", "n/a", "nan", "null", "\\n", "-", "–", "—", "#n/a", "#ref!", "#value!", "#name?"}
)
Columns = Mapping[str, Sequence[str]]
"""Each wanted column's other spellings, the best first, in lower case and without separators."""


@dataclass(slots=True)
class Row:
    origin: str
    """Its file and line."""
    cells: dict[str, str]
    """By column, trimmed. An absent column and a cell like `N/A` are empty."""
    fault: str = ""
    """Why its cells cannot be trusted."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    """In lower case, trimmed, and with the wanted columns under their own names."""
    rows: Iterable[Row]
    """To be read once."""


def table_kind(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_table(source: Source, columns: Columns) -> Table:
    """The header is the first row that names the first of `columns` and one of the others."""
    wanted = _Wanted(source.path, columns, source.columns)
    kind = source.format or table_kind(source.path)
    if kind == "xlsx":
        return _read_workbook(source, wanted)
    if source.path.suffix.lower() == ".gz":
        text = decode(gunzip(source.path), source.path, source.encoding)
    else:
        text = read_text(source.path, source.encoding, MAX_TABLE_BYTES)
    return _read_json_lines(text, wanted) if kind == "jsonl" else _read_delimited(text, wanted)


def as_cell(value: Any) -> str:
    """A JSON value as the text of a cell."""
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class _Wanted:
    """The columns to look for, with the names that the user gave for some."""

    path: Path
    columns: Columns
    named: Mapping[str, str]

    def sources(self, header: list[str]) -> dict[str, str]:
        """The header's name for each column that it has."""
        names = {bare(name): name for name in header} | {name: name for name in header}
        given = {
            c: names.get(n.strip().lower()) or names.get(bare(n)) for c, n in self.named.items()
        }
        free = {spelling: name for spelling, name in names.items() if name not in given.values()}
        usual = {
            column: next((free[s] for s in (column, *others) if s in free), None)
            for column, others in self.columns.items()
        }
        return {column: name for column, name in (usual | given).items() if name}

    def is_header(self, names: list[str]) -> bool:
        found = self.sources(names)
        return next(iter(self.columns)) in found and len(found) > 1

    def no_header(self, candidates: Iterable[list[str]]) -> UserError:
        """The fullest row is the likeliest header."""
        names = max(candidates, key=lambda row: sum(map(bool, row)), default=[])
        if not names:
            return UserError(f"{self.path}: the file is empty")
        self._require_named(names)
        key, *others = self.columns
        advice = f'. Name yours, as in columns = {{ {key} = "…", {others[0]} = "…" }}'
        return UserError(
            f"{self.path}: found no header with the column '{key}' and one of {', '.join(others)}; "
            f"it has {', '.join(filter(None, names))!r:.300}{advice * ('report' in others)}"
        )

    def _require_named(self, header: list[str]) -> None:
        found = self.sources(header)
        for column, name in self.named.items():
            if column not in found:
                cause = unknown_name("column", name, filter(None, header))
                raise UserError(f"{self.path}: `columns.{column}`: {cause}")

    def table(self, header: list[str], records: Iterable[tuple[str, list[str], str]]) -> Table:
        """Each record is an origin, the cells and a fault."""
        if len(header) > MAX_COLUMNS:
            raise UserError(f"{self.path} has more than {MAX_COLUMNS:,} columns")
        self._require_named(header)
        sources = self.sources(header)
        for name in sources.values():
            if (count := header.count(name)) > 1:
                raise UserError(f"{self.path} has {count} columns named '{name}'; keep one")
        renamed = {name: column for column, name in sources.items()}
        return Table([renamed.get(n, n) for n in header], self._rows(header, sources, records))

    def _rows(
        self,
        header: list[str],
        sources: dict[str, str],
        records: Iterable[tuple[str, list[str], str]],
    ) -> Iterator[Row]:
        width = len(header)
        places = {name: place for place, name in enumerate(header) if name}
        places |= {c: places[sources[c]] if c in sources else width for c in self.columns}
        for origin, cells, fault in records:
            repeats_header = cells and cells[0].lower() == header[0] and _names(cells) == header
            if repeats_header or not (fault or any(cells)):
                continue
            if any(cells[width:]):
                fault = "more cells than the header has; put the text in quotation marks"
            values = ["" if len(c) < 8 and c.lower() in _NO_VALUE else c for c in cells[:width]]
            values += [""] * (width + 1 - len(values))  # the last stands for an absent column
            yield Row(origin, {name: values[place] for name, place in places.items()}, fault)


def _names(cells: Iterable[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _read_delimited(text: str, wanted: _Wanted) -> Table:
    candidates = []
    for number, line in enumerate(itertools.islice(_lines(text), _MAX_TITLE_ROWS), 1):
        start = line[: csv.field_size_limit()]
        for delimiter in _DELIMITERS:
            names = _names(next(csv.reader([start], delimiter=delimiter, skipinitialspace=True)))
            if wanted.is_header(names):
                return wanted.table(names, _records(wanted.path, text, delimiter, number))
            candidates.append(names)
    raise wanted.no_header(candidates)


def _records(
    path: Path, text: str, delimiter: str, start: int
) -> Iterator[tuple[str, list[str], str]]:
    """The records after `start` lines, each with the line on which it begins."""
    # Strict, or a quotation mark left open would swallow the rows after it without a word.
    lines = itertools.islice(_lines(text), start, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            yield f"{path}, line {line}", [cell.strip() for cell in cells], ""
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a quoted cell does not end at a delimiter, or a cell is too "
            f'long ({error}); close it, and write a quotation mark within it as ""'
        ) from None


def _read_json_lines(text: str, wanted: _Wanted) -> Table:
    entries: list[tuple[str, dict[str, Any], str]] = []
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            entries.append((f"{wanted.path}, line {number}", *_json_object(line)))
    header = list(dict.fromkeys(name for _, entry, _ in entries for name in entry))
    if entries and not header:
        raise UserError(f"{entries[0][0]}: {entries[0][2] or 'the object is empty'}")
    if not wanted.is_header(header):
        raise wanted.no_header([header])
    plain = wanted.sources(header).values()

    def records() -> Iterator[tuple[str, list[str], str]]:
        for origin, entry, fault in entries:
            for name in plain:
                if isinstance(entry.get(name), list | dict):
                    fault = f"'{name}' holds several values; write a line for each image"
            yield origin, [as_cell(entry.get(name)) for name in header], fault

    return wanted.table(header, records())


def _json_object(line: str) -> tuple[dict[str, Any], str]:
    """By lower-case key; or else a fault."""
    try:
        entry = parse_json(line, "")
    except UserError:
        entry = None
    if not isinstance(entry, dict):
        return {}, "not a whole JSON object; JSON Lines has one on each line"
    return {key.strip().lower(): value for key, value in entry.items()}, ""


def _read_workbook(source: Source, wanted: _Wanted) -> Table:
    """Each row gains the cell `sheet`, so that `where` can choose among sheets."""
    with visible_sheets(source.path) as sheets:
        tables, candidates = {}, []
        for sheet in sheets:
            for number, cells in itertools.islice(sheet_rows(sheet, MAX_COLUMNS), _MAX_TITLE_ROWS):
                candidates.append(names := _names(cells))
                if wanted.is_header(names):
                    tables[sheet] = number, names  # of a header in two tiers, the lower
                elif sheet in tables:
                    break
        if not tables:
            raise wanted.no_header(candidates)
        if len(tables) > 1 and "sheet" not in map(bare, source.where):
            titles = [sheet.title for sheet in tables]
            raise UserError(
                f"{source.path} has a table on each of the sheets {', '.join(titles)}; "
                f'choose, as in where = {{ sheet = "{titles[0]}" }}'
            )
        rows: list[Row] = []
        for sheet, (start, header) in tables.items():
            place = f"{source.path}, sheet {sheet.title}, row"
            records = (
                (f"{place} {n}", c, "") for n, c in sheet_rows(sheet, len(header)) if n > start
            )
            table = wanted.table(header, records)
            for row in table.rows:
                row.cells.setdefault("sheet", sheet.title)
                rows.append(row)
    return Table(table.header, rows)
