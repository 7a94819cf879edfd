"""Pascal VOC: an XML file for each image, in `Annotations/` or beside the images."""

from pathlib import Path
from xml.etree.ElementTree import Element

from data.boxes.index import BoxIndex, Object
from data.boxes.layout import chosen, files_in, images_of, is_split_list
from data.browsing import head, subfolder
from data.dataset import TRUTHS, Source
from fedsilo_core.errors import UserError
from fedsilo_core.files import read_xml

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_IMAGES = ("jpegimages", "pngimages", "images")


def recognises(source: Source) -> bool:
    files = files_in(_annotation_folder(source.path), ".xml")
    return any("<annotation" in head(file, source.encoding).lower() for file in files[:3])


def read(source: Source, index: BoxIndex) -> None:
    path, index.difficult = source.path, True
    annotations = _annotation_folder(path)
    if not (files := files_in(annotations, ".xml")):
        raise UserError(f"{path} is not VOC: expected XML files in it, or in `Annotations`")
    apart = annotations.name.lower() == "annotations" and subfolder(annotations.parent, *_IMAGES)
    folder = images_of(source, apart or subfolder(annotations, *_IMAGES) or annotations, "image")
    used = []
    for file in chosen(source, files, index.dataset):
        with index.skipping_faults():
            root = read_xml(file, source.encoding)
            if root.tag.lower() != "annotation":
                raise UserError(f"{file} is not VOC: it holds <{root.tag}>, not <annotation>")
            for element in root.iter():
                element.tag = element.tag.lower()
            # Files get renamed, and `filename` is then left as it was.
            image = folder.with_stem(file.stem, file, root.findtext("filename", ""))
            used.append(image.stem)
            width, height = (
                _number(root, f"size/{side}", file, "0") for side in ("width", "height")
            )
            index.add(image, _objects(root, file), str(file), "object", (width, height))
    if not is_split_list(path):
        index.dataset.notes += folder.note_unlabelled([*used, *(file.stem for file in files)])
        if splits := subfolder(annotations.parent, "imagesets"):
            index.dataset.notes.append(
                f"{path}: all splits are read; for one, name its list in {splits}"
            )


def _objects(root: Element, file: Path) -> list[Object]:
    """The parts of an object, such as a person's hands, are not objects."""
    objects: list[Object] = []
    for number, element in enumerate(root.findall("object"), 1):
        place = f"{file}, object {number}"
        if not (name := element.findtext("name", "").strip()):
            raise UserError(f"{place}: it has no <name>")
        corners = [_number(element, f"bndbox/{corner}", place) for corner in _CORNERS]
        difficult = TRUTHS.get(element.findtext("difficult", "").strip().lower(), False)
        objects.append((name, corners, difficult, number))
    return objects


def _number(element: Element, tag: str, place: object, default: str = "") -> float:
    text = element.findtext(tag, "").strip() or default
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{place}: <{tag}> should be a number, not '{text}'") from None


def _annotation_folder(path: Path) -> Path:
    """A split's list lies in `ImageSets/Main/`."""
    roots = path.parents[:3] if is_split_list(path) else [path]
    if path.name.lower() in _IMAGES and not files_in(path, ".xml"):
        roots = [path.parent]
    return next(filter(None, (subfolder(root, "annotations") for root in roots)), path)
