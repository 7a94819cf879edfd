"""The cells of an Excel workbook as text, as its sheets show them."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data.archives import open_zip
from fedsilo_core.errors import UserError

_EXCEL_ROWS = 2**20
_ESCAPED_CONTROL = re.compile(r"_x00(0[9AD])_")


@contextmanager
def visible_sheets(path: Path) -> Iterator[list[Any]]:
    """Read their rows within the block, which turns any damage into one message."""
    import openpyxl  # which parses with defusedxml, and so refuses XML entities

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
    """The first `width` cells of each row that has any, with the row's number."""
    sheet.reset_dimensions()  # some programs store wrong ones
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        if number > _EXCEL_ROWS:
            raise ValueError("a row lies beyond Excel's last")
        if any(cell.value is not None for cell in row):
            yield number, [_shown(cell) for cell in row]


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
