"""BDD100K, in Scalabel's JSON: one list of frames (2018 and `det_20`), or a file for each image."""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from data.boxes.index import BoxIndex, Object, attributes_of
from data.boxes.layout import SPLITS, ImageFolder, files_in
from data.boxes.typed_json import Flag, Record, decode, list_entries, read_document
from data.browsing import folder_of, head, subfolder
from data.dataset import Source
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DOCUMENT_BYTES, MAX_TEXT_BYTES

_FORMAT = "BDD100K"
_NEAR_MISSES = {"other vehicle": "car", "other person": "pedestrian", "trailer": "truck"}
"""The benchmark's own mapping: a detection of these is neither right nor wrong."""


class _Box(Record):
    x1: float
    y1: float
    x2: float
    y2: float


class _Flags(Record):
    crowd: Flag = False
    ignored: Flag = False


class _Label(Record):
    category: str | None = None
    box2d: _Box | None = None  # lanes and drivable areas have none
    attributes: _Flags | None = None


class _Size(Record):
    width: float | None = None
    height: float | None = None


class _Frame(Record, rename="camel"):
    name: str = ""
    video_name: str | None = None
    attributes: dict[str, Any] | None = None
    size: _Size | None = None
    labels: list[_Label] | None = None
    objects: list[_Label] | None = None


class _Document(_Frame):
    """With a `name`, it is about one image, and its first frame has the `objects`."""

    frames: list[_Frame] = []


def recognises(source: Source) -> bool:
    files = _label_files(source.path)
    text = head(files[0], source.encoding) if files else ""
    keys = set(re.findall(r'"(name|labels|attributes|frames)"\s*:', text))
    if text.startswith("["):
        return "name" in keys and len(keys) > 1
    return text.startswith("{") and keys >= {"name", "frames"}


def read(source: Source, index: BoxIndex) -> None:
    if not (files := _label_files(source.path)):
        raise UserError(f"{source.path} is not {_FORMAT}: expected JSON files in it")
    is_list = head(files[0], source.encoding).startswith("[")
    if is_list and len(files) > 1:
        names = ", ".join(str(file.relative_to(source.path)) for file in files[:5])
        raise UserError(f"{source.path} holds several lists of labels; name one of them: {names}")
    folder = ImageFolder(source.images or _usual_images(files[0] if is_list else source.path))
    ignored = {name: kind for name, kind in _NEAR_MISSES.items() if not index.asks_for(name)}
    for origin, frame in (_list if is_list else _documents)(files, source.encoding, index):
        attributes = attributes_of({"videoname": frame.video_name, "attributes": frame.attributes})
        if index.selection.keeps(attributes):
            with index.skipping_faults():
                if not (image := folder.find(frame.name)):
                    image = folder.with_stem(PureWindowsPath(frame.name).stem, origin)
                size = (frame.size.width, frame.size.height) if frame.size else (None, None)
                index.add(image, _objects(frame, ignored), origin, "label", size, attributes)


def _objects(frame: _Frame, near_misses: dict[str, str]) -> list[Object]:
    objects: list[Object] = []
    for number, label in enumerate(frame.labels or frame.objects or (), 1):
        if (box := label.box2d) and (name := label.category):
            flags = label.attributes
            crowd = name in near_misses or bool(flags and (flags.crowd or flags.ignored))
            corners = box.x1, box.y1, box.x2, box.y2
            objects.append((near_misses.get(name, name), corners, crowd, number))
    return objects


def _label_files(path: Path) -> list[Path]:
    """The download's root stands for its `labels`, and that for `det_20`."""
    if not path.is_dir():
        return [path]
    inner = subfolder(path, "det_20", "labels")
    return files_in(path, ".json") or (_label_files(inner) if inner else [])


def _list(files: list[Path], encoding: str | None, index: BoxIndex) -> Iterator[tuple[str, _Frame]]:
    [file] = files
    for number, text in enumerate(list_entries(file, encoding), 1):
        origin, frames = f"{file}, entry {number}", []
        with index.skipping_faults():
            frames = [(origin, decode(text, _Frame, origin, _FORMAT))]
        yield from frames


def _documents(
    files: list[Path], encoding: str | None, index: BoxIndex
) -> Iterator[tuple[str, _Frame]]:
    if len(files) == 1:  # it may describe a whole set
        yield from _document(files[0], encoding, MAX_TEXT_BYTES)
        return
    for file in files:
        frames = []
        with index.skipping_faults():
            frames = _document(file, encoding, MAX_DOCUMENT_BYTES)
        yield from frames


def _document(file: Path, encoding: str | None, limit: int) -> list[tuple[str, _Frame]]:
    document = read_document(file, encoding, limit, _Document, _FORMAT)
    if not document.frames:
        raise UserError(f"{file} is not {_FORMAT}: expected a list, or an object with `frames`")
    if document.frames[0].name:
        return [(f"{file}, frame {n}", frame) for n, frame in enumerate(document.frames, 1)]
    document.objects = document.frames[0].objects
    if not PureWindowsPath(document.name).suffix[1:].isalpha():
        document.name += ".jpg"
    return [(str(file), document)]


def _usual_images(path: Path) -> Path:
    """`det_train.json`, `bdd100k_labels_images_train.json` and `train/` go with `100k/train`."""
    split = next((word for word in path.stem.lower().split("_")[::-1] if word in SPLITS), "")
    here = folder_of(path)
    usual = [f"images/100k/{split}", f"bdd100k/images/100k/{split}", f"images/{split}"]
    usual.append(f"bdd100k_images_100k/100k/{split}")
    places = (above / place for above in (here, *here.parents[:3]) for place in usual)
    nearby = (here / "images", here.parent / "images")
    return next((p for p in (*(places if split else ()), *nearby) if p.is_dir()), here)
