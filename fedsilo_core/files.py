"""Reading users' files, and writing ours whole or not at all."""

import errno
import io
import json
import os
import re
import shutil
import stat
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

from fedsilo_core.errors import UserError

FORMAT = 1
"""The version of everything that is stored: run folders, checkpoints and models."""
PARTIAL = ".partial"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
MIB = 2**20
MAX_TEXT_BYTES = 4096 * MIB
"""BDD100K's training labels, the largest file that we know of, have 1.5 GB."""
MAX_DOCUMENT_BYTES = 16 * MIB
"""For settings, and for a file about one image or study."""
MAX_DEPTH = 100
"""Of nesting in JSON, TOML, XML and YAML."""
NO_SETTING = ""
"""The encoding of a file that is not data: it is UTF-8, and no setting can say otherwise."""
JSON_ESCAPE = re.compile(rb"\\.")
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_LONG_DOTTED_KEY = re.compile(rf"(?:^|[{{,])(?:[^.=,{{#\n]++\.){{{MAX_DEPTH}}}", re.MULTILINE)


def read_text(path: Path, encoding: str | None = NO_SETTING, limit: int = MAX_TEXT_BYTES) -> str:
    """With `\\n` for every line end. For a data file, pass its `encoding` setting even if None."""
    with naming_unreadable(path):
        require_size(path, _size(path), limit)
        with path.open("rb") as file:
            return _decoded(file, path, encoding)


def decode(content: bytes, name: Path | str, encoding: str | None) -> str:
    """As `read_text`, for a file that came out of an archive."""
    return _decoded(io.BytesIO(content), name, encoding)


def _decoded(file: BinaryIO, name: Path | str, encoding: str | None) -> str:
    try:
        with io.TextIOWrapper(file, encoding or "utf-8-sig") as stream:
            text = stream.read()
    except UnicodeError:
        raise not_text(name, encoding) from None
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8
        raise not_text(f"{name}, which holds NUL bytes,", encoding)
    return text.removeprefix("\ufeff")


def not_text(name: Path | str, encoding: str | None) -> UserError:
    if encoding:
        return UserError(f"{name} is not {encoding} text, as the setting `encoding` says it is")
    advice = (
        ', or give its `encoding` beside its `path`, such as encoding = "cp1252", "cp949" or '
        '"utf-16"'
    )
    return UserError(f"{name} is not UTF-8 text; save it as UTF-8{advice * (encoding is None)}")


@contextmanager
def naming_unreadable(path: Path | None = None) -> Iterator[None]:
    """Even asking whether a path exists fails under a folder that cannot be read."""
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {error.filename or path}: {error.strerror}") from None


@contextmanager
def naming_unwritable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror}") from None


def _size(path: Path) -> int:
    status = path.stat()
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        raise UserError(f"cannot read {path}: it is a pipe or a device, not a file")
    return status.st_size


def require_size(name: Path | str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{name} is larger than {limit // MIB:,} MiB, the limit for its kind")


def read_json(path: Path, encoding: str | None = NO_SETTING) -> Any:
    return parse_json(read_text(path, encoding), path)


def parse_json(text: str, name: Path | str) -> Any:
    require_shallow_json(text, name)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except ValueError:
        raise UserError(f"{name} holds a number with thousands of digits") from None
    except RecursionError:  # within text that is no JSON anyway
        raise too_deep(name) from None


def require_shallow_json(text: str, name: Path | str) -> None:
    """Of the brackets outside strings, each pass takes away the innermost pairs."""
    if len(text) <= 2 * MAX_DEPTH:
        return
    content = text.encode(errors="replace")
    content = JSON_ESCAPE.sub(b"", content) if b"\\" in content else content
    structure = content.translate(_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(structure.split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets:
        raise too_deep(name)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, limit=MAX_DOCUMENT_BYTES)
    if _LONG_DOTTED_KEY.search(text):  # the parser's time grows with the square of its parts
        raise too_deep(path)
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise too_deep(path) from None
    _require_shallow(document, _inner_containers, path)
    return document


def _inner_containers(value: dict[str, Any] | list[Any]) -> Iterator[Any]:
    items = value.values() if isinstance(value, dict) else value
    return (item for item in items if isinstance(item, dict | list))


def read_xml(path: Path, encoding: str | None = NO_SETTING) -> ElementTree.Element:
    return parse_xml(read_text(path, encoding, MAX_DOCUMENT_BYTES), path)


def parse_xml(text: str, name: Path | str) -> ElementTree.Element:
    if "<!ENTITY" in text:
        raise UserError(f"{name} declares XML entities, which can expand without limit")
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        cause = str(error).partition(":")[0]
        raise UserError(f"{name}, line {error.position[0]}: not valid XML ({cause})") from None
    _require_shallow(root, iter, name)
    return root


def _require_shallow(root: Any, children: Callable[[Any], Iterable[Any]], name: Path | str) -> None:
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for parent in level for child in children(parent)]):
            return
    raise too_deep(name)


def too_deep(name: Path | str) -> UserError:
    return UserError(f"{name} is nested more than {MAX_DEPTH} levels deep")


def check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise UserError(
            f"{path} has format {version}, and this fedsilo reads format {FORMAT}; "
            "a newer format needs a newer fedsilo"
        )


def write_atomically(path: Path, *content: bytes) -> None:
    """After a crash or a full disk, `path` holds the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)  # a failed write does not name its file
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder` once it is filled."""
    partial = folder.with_name(folder.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
