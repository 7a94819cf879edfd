"""YOLO: a folder or a list of images, with a text file of `class cx cy w h` lines for each.

Label files lie under `labels/` where the images lie under `images/`, or beside the images.
"""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from data.boxes.index import BoxIndex, Object
from data.boxes.layout import files_in, is_split_list, lines, require_one_split
from data.browsing import subfolder
from data.dataset import MISSING, Source, folded
from data.images import find_images
from data.images.names import ImageFinder
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DEPTH, MAX_DOCUMENT_BYTES, MIB, read_text, too_deep

_NAME_LISTS = ("classes.txt", "obj.names")
_MAX_YAML_BYTES = MIB  # 40,000 names, and a few seconds for this parser
_LARGEST_COORDINATE = 1.5  # boxes may stick out a little; far more means that they are in pixels


class _Description(NamedTuple):
    names: dict[int, str]
    has_keypoints: bool = False
    """They follow the box, and would pass for a polygon."""


def recognises(source: Source) -> bool:
    return _description(source) is not None


def read(source: Source, index: BoxIndex) -> None:
    path, index.in_shares = source.path, True
    if (description := _description(source)) is None:
        raise UserError(f"{path} is not a folder of YOLO images with a data.yaml in or above it")
    index.declare(description.names.values())
    images, label_of = _images(source), _label_finder(source)
    label_files = [label_of(image) for image in images]
    if not any(label_files) and any(image.exists() for image in images):
        raise UserError(f"{path}: no image has a label file, under `labels/` or beside it")
    for image, file in zip(images, label_files, strict=True):
        with index.skipping_faults():
            objects = _objects(file, description, source.encoding) if file else []
            index.add(image, objects, str(file or path), "line")
    if unlabelled := [image for image, file in zip(images, label_files, strict=True) if not file]:
        index.dataset.notes.append(
            f"{len(unlabelled)} of {len(images)} images have no label file and count as "
            f"background, such as {unlabelled[0]}"
        )
    if path.is_dir():
        _report_lost_images(set(filter(None, label_files)), index)


def _images(source: Source) -> list[Path]:
    if is_split_list(source.path):
        folder = ImageFinder([source.images or source.path.parent])
        return [  # Darknet's lists, and CVAT's, start from the folder above one called `data`
            folder.find(line) or folder.path_of(re.sub(r"^data[/\\]", "", line))
            for _, line in lines(source.path, source.encoding)
        ]
    root = source.images or _swapped(source.path, "labels", "images", within=2)
    root = root if root.is_dir() else source.path
    require_one_split(root, images := find_images(root))
    return images


def _label_finder(source: Source) -> Callable[[Path], Path | None]:
    """With `images`, the source's path is the folder of the labels."""

    @cache
    def labels_for(folder: Path) -> dict[str, Path]:
        places = [folder, _swapped(folder, "images", "labels")]
        if source.images and source.path.is_dir():
            places = [source.path / folder.relative_to(source.images)]
        return {folded(file.stem): file for place in places for file in files_in(place, ".txt")}

    return lambda image: labels_for(image.parent).get(folded(image.stem))


def _report_lost_images(used: set[Path], index: BoxIndex) -> None:
    for folder in sorted({file.parent for file in used if "labels" in file.parts}):
        for file in files_in(folder, ".txt"):
            if file not in used and file.name.lower() not in _NAME_LISTS:
                index.dataset.problems.append(f"{file}: {MISSING}")


def _objects(file: Path, description: _Description, encoding: str | None) -> list[Object]:
    names = description.names
    objects: list[Object] = []
    for number, line in lines(file, encoding):
        place = f"{file}, line {number}"
        try:
            kind, *values = map(float, line.split())
        except ValueError:
            raise UserError(f"{place}: expected the numbers `class cx cy w h`") from None
        if kind not in names:
            raise UserError(f"{place}: class {kind:g} is not among the {len(names)} names")
        if description.has_keypoints:
            values = values[:4]
        if any(value > _LARGEST_COORDINATE for value in values):
            raise UserError(f"{place}: coordinates must be shares of the image, from 0 to 1")
        if len(values) == 4:
            x, y, width, height = values
            box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        elif len(values) >= 6 and len(values) % 2 == 0:  # a polygon
            box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        else:
            raise UserError(f"{place}: expected five numbers, `class cx cy w h`, or a polygon")
        objects.append((names[int(kind)], box, False, number))
    return objects


def _swapped(path: Path, old: str, new: str, within: int | None = None) -> Path:
    """With `new` for the last folder called `old`, among the last `within` ones."""
    for folder in [path, *path.parents][:within]:
        if folder.name.lower() == old:
            other = subfolder(folder.parent, new) or folder.with_name(new)
            return other / path.relative_to(folder)
    return path


def _description(source: Source) -> _Description | None:
    folder = source.path.parent if is_split_list(source.path) else source.path
    if not folder.is_dir():
        return None
    for place in (folder, _swapped(folder, "images", "labels"), *folder.parents[:2]):
        for file in sorted(place.glob("[!.]*.[yY]*[mM][lL]"), key=lambda f: (f.stem != "data", f)):
            try:
                if description := _described_in(file, source.encoding):
                    return description
            except UserError:
                if file.stem == "data":  # any other may be a YAML file of something else
                    raise
        for file in (place / name for name in _NAME_LISTS):
            if file.is_file():
                text = read_text(file, source.encoding, MAX_DOCUMENT_BYTES)
                return _Description(dict(enumerate(map(str.strip, text.strip().split("\n")))))
    return None


class _Loader(yaml.BaseLoader):
    """The base loader keeps a class named `no` or `007` as it is written."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH + 1:  # a value within the last level
            raise RecursionError
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def _described_in(file: Path, encoding: str | None) -> _Description | None:
    try:
        document = yaml.load(read_text(file, encoding, _MAX_YAML_BYTES), _Loader)
        names = document.get("names") if isinstance(document, dict) else None
        if isinstance(names, list):
            names = dict(enumerate(names))
        if not isinstance(names, dict):
            return None
        if not all(isinstance(name, str) for name in names.values()):
            raise ValueError("a name is a list or a table")  # aliases can make one enormous
        return _Description({int(n): name for n, name in names.items()}, "kpt_shape" in document)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{file}, line {line}: not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{file}: cannot read `names`: {error}") from None
    except RecursionError:
        raise too_deep(file) from None
