"""KITTI's object benchmark: `label_2/` has a text file for each image in `image_2/`."""

from pathlib import Path

from data.boxes.index import BoxIndex, Object
from data.boxes.layout import chosen, counterpart, files_in, images_of, is_split_list, lines
from data.browsing import subfolder
from data.dataset import Source
from fedsilo_core.errors import UserError

_LABELS, _IMAGES = "label_2", "image_2"


def recognises(source: Source) -> bool:
    return _label_folder(source.path) is not None


def read(source: Source, index: BoxIndex) -> None:
    path = source.path
    labels = _label_folder(path) or subfolder(path, "labels") or path
    if not (files := files_in(labels, ".txt")):
        raise UserError(f"{path} is not KITTI: expected a folder `{_LABELS}` of text files in it")
    usual = counterpart(labels, _LABELS, _IMAGES) or subfolder(labels.parent, _IMAGES, "images")
    folder = images_of(source, usual, _IMAGES)
    for file in chosen(source, files, index.dataset):
        with index.skipping_faults():
            objects = _objects(file, source.encoding)
            index.add(folder.with_stem(file.stem, file), objects, str(file), "line")
    if not is_split_list(path):
        index.dataset.notes += folder.note_unlabelled(file.stem for file in files)


def _objects(file: Path, encoding: str | None) -> list[Object]:
    objects: list[Object] = []
    for number, line in lines(file, encoding):
        name, *values = line.split()
        try:
            _, _, _, x1, y1, x2, y2 = map(float, values[:7])
        except ValueError:
            raise UserError(
                f"{file}, line {number}: expected a class and then the numbers "
                "`truncated occluded alpha left top right bottom`"
            ) from None
        objects.append((name, (x1, y1, x2, y2), False, number))
    return objects


def _label_folder(path: Path) -> Path | None:
    if is_split_list(path):  # ImageSets/train.txt, beside training/ or in it
        places = (_label_folder(folder) for folder in path.parents[:2])
        return next(filter(None, places), None)
    if path.name.lower() == _LABELS:
        return path
    if path.name == _IMAGES:
        return counterpart(path, _IMAGES, _LABELS)
    root = subfolder(path, f"data_object_{_LABELS}") or path
    return subfolder(subfolder(root, "training") or root, _LABELS)
