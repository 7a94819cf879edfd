"""YOLO: a folder of images, with a text file of `class cx cy w h` lines for each.

Label files lie under `labels/` where the images lie under `images/`, or beside the images.
"""

from pathlib import Path

import yaml

from data.boxes.index import BoxIndex
from data.images import find_images, image_size
from fedsilo_core.errors import UserError
from fedsilo_core.files import read_text

_NAME_LISTS = ("classes.txt", "obj.names")
_SPLITS = {"train", "val", "valid", "test"}
_LARGEST_COORDINATE = 1.5  # boxes may stick out a little; far more means that they are in pixels


def recognises(path: Path) -> bool:
    return path.is_dir() and _class_names(path) is not None


def read(path: Path, index: BoxIndex) -> None:
    names = _class_names(path) if path.is_dir() else None
    if names is None:
        raise UserError(f"{path} is not a folder of YOLO images with a data.yaml in or above it")
    labels = index.match_classes(names.values())
    images = find_images(path)
    splits = _SPLITS & {part for image in images for part in image.relative_to(path).parts}
    if len(splits) > 1:
        raise UserError(f"{path} holds the splits {', '.join(sorted(splits))}; name one of them")
    label_files = [_label_file(image) for image in images]
    if images and not any(label_files):
        raise UserError(f"{path}: no image has a label file, under `labels/` or beside it")
    for image, label_file in zip(images, label_files, strict=True):
        try:
            width, height = size = image_size(image)
            rows = _rows(label_file, names) if label_file else []
        except UserError as problem:
            index.dataset.skip(str(problem))
            continue
        objects = [
            ((x1 * width, y1 * height, x2 * width, y2 * height), labels[name], False)
            for name, (x1, y1, x2, y2) in rows
            if name in labels
        ]
        index.add(image, size, objects)


def _rows(file: Path, names: dict[int, str]) -> list[tuple[str, list[float]]]:
    """Each line's class name and its corners, as shares of the image."""
    rows = []
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            kind, *values = map(float, line.split())
        except ValueError:
            raise UserError(f"{place}: expected the numbers `class cx cy w h`") from None
        if kind not in names:
            raise UserError(f"{place}: class {kind:g} is not among the {len(names)} names")
        if any(value > _LARGEST_COORDINATE for value in values):
            raise UserError(f"{place}: coordinates must be shares of the image, from 0 to 1")
        if len(values) == 4:
            x, y, width, height = values
            box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        elif len(values) >= 6 and len(values) % 2 == 0:  # a polygon
            box = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
        else:
            raise UserError(f"{place}: expected five numbers, `class cx cy w h`, or a polygon")
        rows.append((names[int(kind)], box))
    return rows


def _label_file(image: Path) -> Path | None:
    files = (place.with_suffix(".txt") for place in (_under_labels(image), image))
    return next((file for file in files if file.is_file()), None)


def _under_labels(path: Path) -> Path:
    for folder in (path, *path.parents):
        if folder.name == "images":
            return folder.with_name("labels") / path.relative_to(folder)
    return path


def _class_names(folder: Path) -> dict[int, str] | None:
    for place in (folder, _under_labels(folder), *folder.parents[:2]):
        for file in sorted(place.glob("[!.]*.y*ml"), key=lambda f: (f.stem != "data", f)):
            try:
                # The base loader keeps a class named `no` or `007` as it is written.
                document = yaml.load(read_text(file), yaml.BaseLoader)
                names = document.get("names") if isinstance(document, dict) else None
                if isinstance(names, dict):
                    return {int(key): str(name) for key, name in names.items()}
            except (yaml.YAMLError, ValueError, UserError) as error:
                if file.stem != "data":
                    continue  # a YAML file of something else
                raise UserError(f"{file}: cannot read `names`: {error}") from None
            if isinstance(names, list):
                return dict(enumerate(map(str, names)))
        for file in (place / name for name in _NAME_LISTS):
            if file.is_file():
                return dict(enumerate(map(str.strip, read_text(file).strip().splitlines())))
    return None
