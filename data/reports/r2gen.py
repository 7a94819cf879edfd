"""R2Gen's `annotation.json` (Chen et al. 2020): the findings of each study, listed by split."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from data.browsing import head, named
from data.dataset import Source
from data.reports import mimic
from data.reports.listing import UNKNOWN_VIEW, Listing, row
from data.reports.sections import unwrapped
from data.tables import MAX_TABLE_BYTES, Row, as_cell
from fedsilo_core.errors import UserError
from fedsilo_core.files import parse_json, read_text

_START = re.compile(r'\{\s*"(train|val|test)\w*"\s*:\s*\[')
_INDIANA_ID = re.compile(r"CXR(\d+)_")


def holds(source: Source) -> bool:
    start = head(_file(source), source.encoding)
    return bool(_START.match(start)) and '"image_path"' in start


def read(source: Source) -> Listing:
    path = _file(source)
    splits = parse_json(read_text(path, source.encoding, MAX_TABLE_BYTES), path)
    if not _lists_reports(splits):
        raise UserError(
            f"{path} is not R2Gen's annotation.json, which lists `image_path` and `report` under "
            '"train", "val" and "test"; a table in JSON Lines needs format = "jsonl"'
        )
    views = mimic.views([path.parent], source.encoding)
    rows = (
        image
        for split, entries in splits.items()
        for number, entry in enumerate(entries, 1)
        for image in _rows(f"{path}, {split} entry {number}", split, entry, views)
    )
    return Listing(rows, [path.parent / "images", path.parent / "files", path.parent], "")


def _file(source: Source) -> Path:
    return next(iter(named("annotation.json", source.path)), source.path)


def _lists_reports(splits: Any) -> bool:
    if not isinstance(splits, dict) or not all(isinstance(v, list) for v in splits.values()):
        return False
    return any(isinstance(e, dict) and "image_path" in e for v in splits.values() for e in v)


def _rows(origin: str, split: str, entry: Any, views: Mapping[str, str]) -> Iterator[Row]:
    if not isinstance(entry, dict):
        yield row(origin, "not an object with `image_path` and `report`", split=split)
        return
    images, report = entry.get("image_path") or [""], entry.get("report") or ""
    images = images if isinstance(images, list) else [images]
    if not all(isinstance(text, str) for text in (report, *images)):
        yield row(origin, "`image_path` and `report` should be text", split=split)
        return
    name = as_cell(entry.get("id"))
    indiana = _INDIANA_ID.match(name)
    for image in images:
        yield row(
            origin,
            image=image.strip(),
            findings=unwrapped(report),
            patient=indiana[1] if indiana else as_cell(entry.get("subject_id")),
            study=as_cell(entry.get("study_id")) or name or origin,
            view=views.get(PureWindowsPath(image).stem, UNKNOWN_VIEW),
            split=split,
            id=name,
        )
