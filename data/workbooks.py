"""The cells of an Excel workbook as text, as its sheets show them."""

import datetime
import os
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data.archives import open_zip
from fedsilo_core.errors import UserError

_EXCEL_ROWS = 2**20
_ESCAPED_CONTROL = re.compile(r"_x00(0[9AD])_")
_MERGED = re.compile(rb"<(?:\w+:)?mergeCell\s+ref=.([A-Z]+)(\d+):[A-Z]+(\d+)")


@contextmanager
def visible_sheets(path: Path) -> Iterator[list[Any]]:
    """Read their rows within the block, which turns any damage into one message."""
    import openpyxl  # which parses with defusedxml, and so refuses XML entities

    if os.access(path, os.R_OK) and not zipfile.is_zipfile(path):
        raise UserError(
            f"cannot read {path}: it is cut short, locked with a password, or no .xlsx workbook"
        )
    open_zip(path).close()
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that we do not need
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    except UserError:
        raise
    except Exception as error:  # openpyxl has no error type of its own for a damaged file
        cause = error.__cause__ or error
        raise UserError(f"{path} is not a readable Excel workbook ({cause!r:.200})") from None


def sheet_rows(sheet: Any, width: int) -> Iterator[tuple[int, list[str]]]:
    """The first `width` cells of each row that has any, with the row's number.

    A cell that is merged over several rows is in each of them.
    """
    sheet.reset_dimensions()  # some programs store wrong ones
    merges = _merges(sheet)
    carried: dict[int, tuple[int, str]] = {}
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        if number > _EXCEL_ROWS:
            raise ValueError("a row lies beyond Excel's last")
        if any(cell.value is not None for cell in row):
            cells = [_shown(cell) for cell in row]
            carried |= {c: (last, cells[c]) for c, last in merges.get(number, ()) if c < width}
            for column, (last, text) in carried.items():
                if number <= last:
                    cells[column] = text
            yield number, cells


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, the first column (from 0) and last row. A streamed sheet does not tell them."""
    from openpyxl.utils import column_index_from_string

    merges = defaultdict(list)
    with sheet._get_source() as xml:
        for column, first, last in _MERGED.findall(xml.read()):
            merges[int(first)].append((column_index_from_string(column.decode()) - 1, int(last)))
    return merges


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value).strip()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if type(value) in (int, float) and value == int(value):
        pattern = cell.number_format  # "0000" shows the id 7 as 0007
        return str(int(value)).zfill(0 if pattern.strip("0") else len(pattern))
    return "" if value is None else str(value)
