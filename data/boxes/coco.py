"""COCO JSON. `file_name` is relative to the JSON file, or to the usual image folder near it."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from data.boxes.index import BoxIndex
from data.images import image_size
from fedsilo_core.errors import UserError
from fedsilo_core.files import read_json


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".json" if path.is_file() else len(_json_files(path)) == 1


def read(path: Path, index: BoxIndex) -> None:
    if path.is_dir():
        if not recognises(path):
            raise UserError(f"{path} does not hold exactly one JSON file; name the COCO file")
        [path] = _json_files(path)
    document = read_json(path)
    if not isinstance(document, dict):
        raise UserError(f"{path} is not COCO: expected an object with `images` and `annotations`")
    try:
        _read_document(path, document, index)
    except KeyError as key:
        raise UserError(f"{path} is not COCO: the key {key} is missing") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is not COCO: a value has the wrong form ({error})") from None


def _read_document(path: Path, document: dict[str, Any], index: BoxIndex) -> None:
    # Some exporters write an id as a number in one list and as text in another.
    names = {str(entry["id"]): str(entry["name"]) for entry in document["categories"]}
    images = {str(entry["id"]): entry for entry in document["images"]}
    if len(images) < len(document["images"]) or len(names) < len(document["categories"]):
        raise UserError(f"{path}: two images or two categories share one id")
    labels = index.match_classes(names.values())

    objects = defaultdict(list)
    for entry in document["annotations"]:
        image, category = str(entry["image_id"]), str(entry["category_id"])
        if category not in names:
            raise UserError(f"{path}: an annotation has category {category}, which is not listed")
        if image not in images:
            index.dataset.problems.append(f"{path}: an annotation's image {image} is not listed")
        elif names[category] in labels:
            x, y, width, height = map(float, entry["bbox"])
            crowd = bool(int(entry.get("iscrowd") or 0))
            objects[image].append(((x, y, x + width, y + height), labels[names[category]], crowd))

    files = {key: entry["file_name"].replace("\\", "/") for key, entry in images.items()}
    folder = _image_folder(path, list(files.values())[:20])
    for key, entry in images.items():
        file = folder / files[key]
        try:
            size = image_size(file)
        except UserError as problem:
            index.dataset.skip(str(problem))
            continue
        stated = int(entry.get("width") or size[0]), int(entry.get("height") or size[1])
        if stated == size:
            fields = {k.lower(): str(v).strip() for k, v in entry.items() if v is not None}
            index.add(file, size, objects[key], fields)
        else:
            index.dataset.skip(
                f"{file} is {size[0]}x{size[1]} when upright, but {path.name} says "
                f"{stated[0]}x{stated[1]}, so its boxes would not fit"
            )


def _image_folder(path: Path, some_files: list[str]) -> Path:
    here, above = path.parent, path.parent.parent
    split = path.stem.rpartition("_")[2]  # instances_train2017.json goes with train2017/
    places = [here, here / "images", here / split, above / split, above / "images" / split]
    places.append(above / "images")
    return max(places, key=lambda place: sum((place / file).is_file() for file in some_files))


def _json_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.json") if not path.name.startswith(".")]
