"""Looking around a data set's folders, to recognise its format and find its files."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from data.dataset import Source
from fedsilo_core.errors import UserError

_HEAD_BYTES = 2**16


def require_present(source: Source) -> None:
    if not source.path.exists():
        raise UserError(f"{source.path} does not exist")
    if source.images and not source.images.is_dir():
        raise UserError(f"`images` names {source.images}, which is not a folder")


def folder_of(path: Path) -> Path:
    """The path itself, or the folder that it lies in."""
    return path if path.is_dir() else path.parent


def names_in(folder: Path) -> list[str]:
    """Without hidden ones, such as `.DS_Store` and `._a.txt`. Empty for anything but a folder."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 - paths are slow to make
    return sorted(name for name in names if not name.startswith("."))


def named(pattern: str, *folders: Path) -> list[Path]:
    """The folders' entries that match a lower-case pattern in any case."""
    return [
        folder / name
        for folder in folders
        for name in names_in(folder)
        if fnmatchcase(name.lower(), pattern)
    ]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names`, given in lower case, that is a folder in `folder`."""
    found = {name.lower(): folder / name for name in names_in(folder) if name.lower() in names}
    return next((found[name] for name in names if name in found and found[name].is_dir()), None)


def head(file: Path, encoding: str | None) -> str:
    """A file's start, only to recognise it by: its reader names whatever is wrong with it."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        start = stream.read(_HEAD_BYTES).decode(encoding or "utf-8", "ignore")
    return start.replace("\0", "").lstrip("\ufeff \t\r\n")
