"""Recognises the format of detection data, and reads it."""

from collections.abc import Mapping, Sequence

from data.boxes import coco, yolo
from data.boxes.index import BoxIndex, BoxSample
from data.dataset import Dataset, Source
from fedsilo_core.errors import UserError, unknown_name

READERS = {"yolo": yolo, "coco": coco}


def recognise(source: Source) -> str | None:
    """The name of the format that `source` states or seems to have, if it is one of boxes."""
    if source.format:
        return source.format.lower() if source.format.lower() in READERS else None
    if not source.path.exists():
        return None
    return next((name for name, reader in READERS.items() if reader.recognises(source.path)), None)


def read_boxes(
    source: Source, classes: Sequence[str], rename: Mapping[str, str], *, strict: bool = True
) -> Dataset[BoxSample]:
    if not source.path.exists():
        raise UserError(f"{source.path} does not exist")
    recognised = (name for name, reader in READERS.items() if reader.recognises(source.path))
    name = source.format or next(recognised, None)
    if name is None:
        raise UserError(
            f"cannot tell the format of {source.path}: expected a COCO JSON file, or a folder "
            "of YOLO images with a data.yaml in or above it"
        )
    if name.lower() not in READERS:
        raise UserError(unknown_name("format", name, READERS))
    index = BoxIndex(source.path, classes, rename)
    READERS[name.lower()].read(source.path, index)
    return index.finish(strict)
