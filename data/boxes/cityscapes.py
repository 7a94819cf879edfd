"""Cityscapes: boxes around the polygons or the instance masks of `gtFine/SPLIT/CITY/`.

A polygon goes on behind whatever hides its object, so its box can exceed that of the mask.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from data.boxes.index import BoxIndex, Object
from data.boxes.layout import counterpart, images_of, require_one_split
from data.boxes.typed_json import Flag, Record, read_document
from data.browsing import subfolder
from data.dataset import Source
from data.images import image_size
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DOCUMENT_BYTES

INSTANCE_CLASSES = {
    24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus", 29: "caravan", 30: "trailer",
    31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip
"""By label id. A mask has id × 1000 + n for an instance, and the bare id for a group."""
_LABELS, _IMAGES = "gtFine", "leftImg8bit"
_POLYGONS, _MASKS = "_polygons.json", "_instanceIds.png"
Reading = tuple[list[Object], tuple[float | None, float | None]]


class _Polygon(Record):
    label: str
    polygon: list[tuple[float, float]]
    deleted: Flag = False


class _Document(Record, rename="camel"):
    objects: list[_Polygon]
    img_width: float | None = None
    img_height: float | None = None


def recognises(source: Source) -> bool:
    return bool(_files(source.path, _POLYGONS))


def recognises_masks(source: Source) -> bool:
    return bool(_files(source.path, _MASKS))


def read(source: Source, index: BoxIndex) -> None:
    _read(source, index, _POLYGONS, "object", lambda file: _polygons(file, source.encoding))


def read_masks(source: Source, index: BoxIndex) -> None:
    _read(source, index, _MASKS, "instance", _instances)


def _read(
    source: Source, index: BoxIndex, ending: str, unit: str, objects_in: Callable[[Path], Reading]
) -> None:
    if not (files := _files(source.path, ending)):
        raise UserError(f"{source.path} is not a split in `{_LABELS}`, with files *{ending}")
    labels = _label_folder(source.path)
    require_one_split(labels, files)
    usual = source.path if _IMAGES in source.path.parts[-3:] else None
    folder = images_of(source, usual or counterpart(labels, _LABELS, _IMAGES), _IMAGES)
    views = defaultdict(list)  # Foggy Cityscapes has each frame in three densities
    for image in folder.images:
        frame, _, variant = image.stem.lower().partition(f"_{_IMAGES.lower()}")
        views[frame].append((image, variant.lstrip("_")))

    for file in files:
        frame = file.name.removesuffix(ending).rpartition("_")[0].lower()
        missing = [(folder.path / file.parent.name / f"{frame}_{_IMAGES}.png", "")]
        for image, variant in views.get(frame, missing):
            attributes = {"city": frame.rsplit("_", 2)[0], "group": frame, "variant": variant}
            if index.selection.keeps(attributes):
                with index.skipping_faults():
                    objects, size = objects_in(file)
                    index.add(image, objects, str(file), unit, size, attributes)


def _polygons(file: Path, encoding: str | None) -> Reading:
    document = read_document(file, encoding, MAX_DOCUMENT_BYTES, _Document, "Cityscapes")
    objects: list[Object] = []
    for number, entry in enumerate(document.objects, 1):
        name = entry.label.removesuffix("group")
        if name in INSTANCE_CLASSES.values() and not entry.deleted:
            xs, ys = zip(*entry.polygon or [(0, 0)], strict=True)
            objects.append(
                (name, (min(xs), min(ys), max(xs), max(ys)), name != entry.label, number)
            )
    return objects, (document.img_width, document.img_height)


def _instances(file: Path) -> Reading:
    """All of a class's groups have one value, so each connected part of it is a region."""
    from scipy import ndimage

    size = image_size(file)
    try:
        with Image.open(file) as image:
            mask = np.asarray(image)
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"{file}: not a readable mask ({error})") from None
    if mask.ndim != 2 or mask.itemsize < 2:
        raise UserError(f"{file}: expected a mask of 16-bit instance ids")
    objects: list[Object] = []
    for value, extent in enumerate(ndimage.find_objects(mask), 1):
        if extent and (name := INSTANCE_CLASSES.get(value // 1000 or value)):
            is_group = value < 1000
            parts = ndimage.find_objects(ndimage.label(mask == value)[0]) if is_group else [extent]
            objects += (
                (name, (x.start, y.start, x.stop, y.stop), is_group, value) for y, x in parts
            )
    return objects, size


def _label_folder(path: Path) -> Path:
    if _IMAGES in path.parts[-3:]:
        return counterpart(path, _IMAGES, _LABELS) or path
    return subfolder(path, _LABELS.lower()) or path


def _files(path: Path, ending: str) -> list[Path]:
    """In a city, a split or `gtFine` itself. Other folders are searched only one level down."""
    folder = _label_folder(path)
    depths = range(3 if folder.name == _LABELS else 2)
    return sorted(file for depth in depths for file in folder.glob("*/" * depth + f"[!.]*{ending}"))
