"""Finding a data set's files, whatever their letter case, path separators or Unicode form."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from data.dataset import Dataset, Source, folded
from data.images import find_images
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DOCUMENT_BYTES, read_text

SPLITS = ("train", "val", "valid", "test")
_HEAD_BYTES = 2**16


def _names(folder: Path) -> list[str]:
    """Without hidden ones, such as `.DS_Store` and `._a.txt`. Empty for anything but a folder."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208 - paths are slow to make
    return sorted(name for name in names if not name.startswith("."))


def files_in(folder: Path, suffix: str) -> list[Path]:
    return [folder / name for name in _names(folder) if name.lower().endswith(suffix)]


def subfolder(folder: Path, *names: str) -> Path | None:
    """The first of `names`, given in lower case, that is a folder in `folder`."""
    found = {name.lower(): folder / name for name in _names(folder) if name.lower() in names}
    return next((found[name] for name in names if name in found and found[name].is_dir()), None)


def counterpart(path: Path, old: str, new: str) -> Path | None:
    """The folder with `new` for `old` in its path. Two archives may be unpacked side by side."""
    before, found, after = str(path).rpartition(old)
    places = (before + new + after, before.replace(old, new) + new + after) if found else ()
    return next((Path(place) for place in places if Path(place).is_dir()), None)


def head(file: Path, encoding: str | None) -> str:
    """Enough of a file to tell its format. Faults are left for the reader to report."""
    if not file.is_file():
        return ""
    with file.open("rb") as stream:
        return (
            stream.read(_HEAD_BYTES).decode(encoding or "utf-8", "ignore").lstrip("\ufeff \t\r\n")
        )


def require_one_split(folder: Path, files: Iterable[Path]) -> None:
    parts = {part.lower() for file in files for part in file.parts[len(folder.parts) :]}
    if len(splits := parts.intersection(SPLITS)) > 1:
        raise UserError(f"{folder} holds the splits {', '.join(sorted(splits))}; name one of them")


def is_split_list(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and path.is_file()


def lines(file: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    for number, line in enumerate(read_text(file, encoding, MAX_DOCUMENT_BYTES).split("\n"), 1):
        if text := line.strip():
            yield number, text


def chosen(source: Source, files: Sequence[Path], dataset: Dataset[Any]) -> list[Path]:
    """The annotation files that `source.path` lists by name, if it is such a list; or all."""
    if not is_split_list(source.path):
        return list(files)
    by_name, listed = {folded(file.stem): file for file in files}, {}
    for number, line in lines(source.path, source.encoding):
        name = re.sub(r"\s+(-1|0|1)$", "", line)  # a list for one class says if the image has it
        names = (line, name, PureWindowsPath(name).stem)
        if file := next(filter(None, (by_name.get(folded(name)) for name in names)), None):
            listed[file] = number
        else:
            dataset.skip(f"{source.path}, line {number}: '{line}' has no annotation file")
    return list(listed)


class ImageFolder:
    """Finds images by the names that annotations give them. It is listed only if need be."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, name: str) -> Path | None:
        """By a relative path. An absolute one, from another machine, is cut down until it fits."""
        stated = name.strip().replace("\\", "/")
        if os.path.isfile(path := self.path / stated):  # noqa: PTH113 - no name makes this raise
            return path
        parts = PurePosixPath(stated).parts
        cuts = len(parts) if PureWindowsPath(stated).anchor else 1
        found = (self._by_path.get(folded("/".join(parts[cut:]))) for cut in range(cuts))
        return next(filter(None, found), None)

    def named(self, name: str) -> Path:
        """As `find`, or else the path at which the image is missing."""
        return self.find(name) or self.path / name

    def with_stem(self, stem: str, origin: object, name: str = "") -> Path:
        """The image of this name and any extension. The annotation's own `name` decides a tie."""
        found = self._by_stem.get(folded(stem), [])
        found = [path for path in found if path.parent == self.path] or found
        if len(found) == 1:
            return found[0]
        if path := self.find(name):
            return path
        if found:
            raise UserError(f"{origin}: its image could be {' or '.join(map(str, found[:2]))}")
        raise UserError(f"{origin}: the image is missing; {self.path} has none called '{stem}'")

    def note_unlabelled(self, stems: Iterable[str]) -> list[str]:
        """Says so if images have no annotation file: they are unlabelled, not empty."""
        if not (unused := sorted(self._by_stem.keys() - set(map(folded, stems)))):
            return []
        example = self._by_stem[unused[0]][0]
        return [f"{len(unused)} images have no annotation file and are not used, such as {example}"]

    @cached_property
    def images(self) -> list[Path]:
        return find_images(self.path)

    @cached_property
    def _by_path(self) -> Mapping[str, Path]:
        depth = len(self.path.parts)
        return {folded("/".join(path.parts[depth:])): path for path in self.images}

    @cached_property
    def _by_stem(self) -> Mapping[str, list[Path]]:
        found = defaultdict(list)
        for path in self.images:
            found[folded(path.stem)].append(path)
        return found


def images_of(source: Source, usual: Path | None, name: str) -> ImageFolder:
    if not (folder := source.images or usual):
        raise UserError(f"{source.path}: cannot find its {name} folder; name it with `images`")
    return ImageFolder(folder)
