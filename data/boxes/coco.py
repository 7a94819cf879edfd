"""COCO JSON. `file_name` is relative to the JSON file, or to the usual image folder near it."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any, cast

from data.boxes.index import BoxIndex, Object, attributes_of
from data.boxes.layout import files_in
from data.boxes.typed_json import Flag, Record, convert, read_document
from data.browsing import head
from data.dataset import Source
from data.images.names import ImageFinder
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_TEXT_BYTES

_FIRST_KEYS = re.compile(r'"(?:images|annotations|categories|info|licenses)"\s*:')
Id = int | str


class _Category(Record):
    id: Id
    name: str | int


class _Annotation(Record):
    image_id: Id
    category_id: Id
    bbox: tuple[float | None, ...] | None = None
    iscrowd: Flag = False
    ignore: Flag = False


class _Document(Record):
    categories: list[_Category]
    images: list[dict[str, Any]]
    annotations: list[_Annotation]


class _Image(Record):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


def recognises(source: Source) -> bool:
    files = _json_files(source.path)
    text = head(files[0], source.encoding) if len(files) == 1 else ""
    return text.startswith("{") and bool(_FIRST_KEYS.search(text))


def read(source: Source, index: BoxIndex) -> None:
    if len(files := _json_files(source.path)) != 1:
        raise UserError(f"{source.path} is not one JSON file; name the COCO file")
    [path] = files
    document = read_document(path, source.encoding, MAX_TEXT_BYTES, _Document, "COCO")
    images = convert(document.images, list[_Image], f"{path}, `images`,", "COCO")
    # Some exporters write an id as a number in one list and as text in another.
    names = {str(category.id): str(category.name) for category in document.categories}
    ids = {str(image.id) for image in images}
    if len(ids) < len(images) or len(names) < len(document.categories):
        raise UserError(f"{path}: two images or two categories share one id")
    index.declare(names.values())

    numbers = defaultdict(list)
    for number, annotation in enumerate(document.annotations, 1):
        numbers[str(annotation.image_id)].append(number)
    index.dataset.problems += (
        f"{path}, annotation {numbers[key][0]}: its image {key} is not listed"
        for key in numbers
        if key not in ids
    )

    def objects_of(image: _Image) -> list[Object]:
        objects: list[Object] = []
        for number in numbers[str(image.id)]:
            entry = document.annotations[number - 1]
            if (name := names.get(str(entry.category_id))) is None:
                category = entry.category_id
                raise UserError(f"{path}, annotation {number}: category {category} is not listed")
            try:
                x, y, width, height = cast("tuple[float, ...]", entry.bbox)
                corners = x, y, x + width, y + height
            except (TypeError, ValueError):
                cause = "`bbox` is not [x, y, width, height]"
                raise UserError(f"{path}, annotation {number}: {cause}") from None
            crowd = bool(entry.iscrowd or entry.ignore)
            objects.append((name, corners, crowd, number))
        return objects

    folder = _image_folder(source, path, [image.file_name for image in images[:20]])
    for number, (image, fields) in enumerate(zip(images, document.images, strict=True), 1):
        if index.selection.keeps(attributes := attributes_of(fields)):
            with index.skipping_faults():
                file, size = folder.path_of(image.file_name), (image.width, image.height)
                origin = f"{path}, image {number}"
                index.add(file, objects_of(image), origin, "annotation", size, attributes)


def _image_folder(source: Source, path: Path, some_names: list[str]) -> ImageFinder:
    if source.images:
        return ImageFinder([source.images])
    here, above = path.parent, path.parent.parent
    split = path.stem.rpartition("_")[2]  # instances_train2017.json goes with train2017/
    places = [here, here / "images", here / split, here / "images" / split, here / "data"]
    places += [above / split, above / "images" / split, above / "images"]
    folders = [ImageFinder([place]) for place in places]
    exact = [sum((place / name).is_file() for name in some_names) for place in places]
    # Only if no name fits exactly is it worth listing every folder.
    found = exact if any(exact) else [sum(map(bool, map(f.find, some_names))) for f in folders]
    return folders[found.index(max(found))]


def _json_files(path: Path) -> list[Path]:
    return files_in(path, ".json") if path.is_dir() else [path] * (path.suffix.lower() == ".json")
