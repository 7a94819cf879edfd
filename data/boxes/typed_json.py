"""Large JSON files, decoded into just the fields that a reader needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from fedsilo_core.errors import UserError
from fedsilo_core.files import (
    JSON_ESCAPE,
    MAX_DEPTH,
    MAX_DOCUMENT_BYTES,
    MAX_TEXT_BYTES,
    not_text,
    parse_json,
    read_text,
    require_shallow_json,
    require_size,
    too_deep,
)

T = TypeVar("T")
Flag = bool | float | None  # a table of numbers has 1.0 for true
_BLOCK = 2**19  # characters; small enough for the processor's cache


class Record(msgspec.Struct, gc=False):
    """Millions of these are made at once, which the garbage collector need not visit."""


def read_document(path: Path, encoding: str | None, limit: int, kind: type[T], format: str) -> T:
    require_shallow_json(text := read_text(path, encoding, limit), path)
    return decode(text, kind, path, format)


def decode(text: str | bytes, kind: type[T], origin: object, format: str) -> T:
    """Numbers and truths may be written as text. `origin` and `format` are for messages."""
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{origin} is not {format}: {error}") from None
    except (msgspec.DecodeError, RecursionError):
        # Python's own parser takes the NaN that Python writes, and names the line of a fault.
        value = parse_json(text if isinstance(text, str) else text.decode(), str(origin))
        return convert(value, kind, origin, format)


def convert(value: object, kind: type[T], origin: object, format: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{origin} is not {format}: {error}") from None


def list_entries(path: Path, encoding: str | None) -> Iterator[bytes]:
    """The text of each object in a JSON list. The file is never in memory as a whole."""
    require_size(path, path.stat().st_size, MAX_TEXT_BYTES)
    count, rest = 0, b""
    for block in _blocks(path, encoding):
        rest += block
        done = 0
        for start, end in _outer_objects(rest, path, in_list=count > 0):
            if rest[done:start].strip() != (b"," if count else b"["):
                raise UserError(f"{path}: not a JSON list of objects, after entry {count}")
            yield rest[start:end]
            count, done = count + 1, end
        rest = rest[done:]
        require_size(f"{path}, entry {count + 1}", len(rest), MAX_DOCUMENT_BYTES)
    if b"".join(rest.split()) != (b"]" if count else b"[]"):
        raise UserError(f"{path}: the JSON list is cut short or damaged after entry {count}")


def _blocks(path: Path, encoding: str | None) -> Iterator[bytes]:
    try:
        with path.open(encoding=encoding or "utf-8", newline="") as file:
            yield file.read(1).lstrip("\ufeff").encode()
            while block := file.read(_BLOCK):
                yield block.encode()
    except UnicodeError:
        raise not_text(path, encoding) from None


def _outer_objects(text: bytes, path: Path, *, in_list: bool) -> Iterator[tuple[int, int]]:
    """Where each whole object of the list starts and ends. A bracket in a string does not count."""
    codes = np.frombuffer(JSON_ESCAPE.sub(b"..", text) if b"\\" in text else text, np.uint8)
    curled = codes | (ord("[") ^ ord("{"))  # square brackets differ from braces in this one bit
    marks = np.flatnonzero((curled == ord("{")) | (curled == ord("}")))
    marks = marks[np.flatnonzero(codes == ord('"')).searchsorted(marks) % 2 == 0]
    depth = in_list + np.where(curled[marks] == ord("{"), 1, -1).cumsum()
    if depth.max(initial=0) > MAX_DEPTH:
        raise too_deep(path)
    starts = marks[(codes[marks] == ord("{")) & (depth == 2)]
    ends = marks[(codes[marks] == ord("}")) & (depth == 1)] + 1
    return zip(starts.tolist(), ends.tolist(), strict=False)
