"""Finding a data set's files, whatever their letter case, path separators or Unicode form."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

from data.browsing import names_in
from data.dataset import MISSING, Dataset, Source, folded
from data.images import find_images
from data.images.names import ImageFinder
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DOCUMENT_BYTES, read_text

SPLITS = ("train", "val", "valid", "test")
_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?[_-]?(?:\d{4}|extra)?")


def files_in(folder: Path, suffix: str) -> list[Path]:
    return [folder / name for name in names_in(folder) if name.lower().endswith(suffix)]


def counterpart(path: Path, old: str, new: str) -> Path | None:
    """The folder with `new` for `old` in its path. Two archives may be unpacked side by side."""
    before, found, after = str(path).rpartition(old)
    places = (before + new + after, before.replace(old, new) + new + after) if found else ()
    return next((Path(place) for place in places if Path(place).is_dir()), None)


def require_one_split(folder: Path, files: Iterable[Path]) -> None:
    parts = {part.lower() for file in files for part in file.parts[len(folder.parts) : -1]}
    splits = {found[0]: found[1] for found in map(_SPLIT.fullmatch, parts) if found}
    if len(set(splits.values())) > 1:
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


class ImageFolder(ImageFinder):
    """Also finds the image of an annotation file that is named after it, at any depth."""

    def __init__(self, path: Path) -> None:
        super().__init__([path])
        self.path = path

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
        raise UserError(f"{origin}: {MISSING}; {self.path} has none called '{stem}'")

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
    def _by_stem(self) -> Mapping[str, list[Path]]:
        found = defaultdict(list)
        for path in self.images:
            found[folded(path.stem)].append(path)
        return found


def images_of(source: Source, usual: Path | None, name: str) -> ImageFolder:
    if not (folder := source.images or usual):
        raise UserError(f"{source.path}: cannot find its {name} folder; name it with `images`")
    return ImageFolder(folder)
