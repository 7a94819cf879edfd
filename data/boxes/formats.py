"""Recognises the format of detection data, and reads it."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from data.boxes import bdd100k, cityscapes, coco, kitti, voc, yolo
from data.boxes.index import BoxIndex, BoxSample
from data.browsing import require_present
from data.dataset import Dataset, Source
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.files import naming_unreadable


class Reader(NamedTuple):
    recognises: Callable[[Source], bool]
    read: Callable[[Source, BoxIndex], None]


READERS = {
    "kitti": Reader(kitti.recognises, kitti.read),
    "voc": Reader(voc.recognises, voc.read),
    "bdd100k": Reader(bdd100k.recognises, bdd100k.read),
    "cityscapes": Reader(cityscapes.recognises, cityscapes.read),
    "cityscapes-masks": Reader(cityscapes.recognises_masks, cityscapes.read_masks),
    "coco": Reader(coco.recognises, coco.read),
    "yolo": Reader(yolo.recognises, yolo.read),
}
"""In the order in which they are tried: YOLO asks only for a list of names somewhere near."""


def recognise(source: Source) -> str | None:
    """The name of the format that `source` states or seems to have, if it is one of boxes."""
    if source.format:
        return source.format if source.format in READERS else None
    with naming_unreadable(source.path):
        readers = READERS.items() if source.path.exists() else ()
        return next((name for name, reader in readers if reader.recognises(source)), None)


def read_boxes(
    source: Source, classes: Sequence[str], rename: Mapping[str, str], *, strict: bool = True
) -> Dataset[BoxSample]:
    """Empty `classes` are all that the data names. Unless `strict`, any share may be skipped."""
    if source.columns or source.section:
        setting = "columns" if source.columns else "section"
        raise UserError(f"{source.path}: `{setting}` is a setting for reports, not for boxes")
    if source.format and source.format not in READERS:
        raise UserError(unknown_name("format", source.format, READERS))
    with naming_unreadable(source.path), _without_garbage_collection():
        require_present(source)
        index = BoxIndex(source, classes, rename)
        READERS[recognise(source) or _by_extension(source.path)].read(source, index)
        return index.finish(strict)


def _by_extension(path: Path) -> str:
    """The reader that can best say what is wrong with a file that none recognises."""
    if path.suffix.lower() == ".json":
        return "coco"
    if path.suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{path} lists several splits; name one's folder, such as images/train")
    raise UserError(
        f"cannot tell the format of {path}. Name a COCO or BDD100K JSON file, KITTI's `training`, "
        "a split in Cityscapes' `gtFine`, a VOC folder or split list, or a folder of YOLO images "
        "with a data.yaml in or above it; or state `format` and `encoding`"
    )


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Readers make millions of objects and no cycles; looking for some took a tenth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
