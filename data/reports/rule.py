"""The one rule, for every format, of which images are used. What it leaves out is counted.

An image needs report text and a frontal view. Where a study has no image known to be frontal, its
first image of unknown view stands in. A table that gives no view is taken to list frontal images.
"""

import re
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path
from typing import Literal

from data.dataset import TRUTHS, Dataset, Source, bare, folded
from data.images import image_size
from data.images.names import ImageFinder
from data.reports.listing import UNKNOWN_VIEW, Listing
from data.reports.samples import ReportSample, count
from data.reports.sections import TEXT_COLUMNS, chosen_text
from data.selection import Selection, some_of
from data.tables import Row
from fedsilo_core.errors import UserError

_FRONTAL = re.compile(r"\b(frontal|front|pa|ap|postero ?anterior|antero ?posterior)\b")
_LATERAL = re.compile(r"\b(lateral|lat|side|[lr]?l)\b")
_OTHER_VIEW = re.compile(r"\b([lr]ld|oblique|[lr][ap]o|decubitus|axial|coronal|swimmers?)\b")
_NORMAL = {**TRUTHS, "normal": True, "abnormal": False, "": None}
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
_DROPS = {
    "dropped_no_image": "no image",
    "dropped_no_text": "no report text",
    "dropped_not_frontal": "a view that is not frontal (frontal, PA or AP)",
    "dropped_unknown_view": "an unknown view, beside an image of the study that is used",
    "dropped_repeated": "the image and report of an earlier one",
}


def apply_rule(listing: Listing, source: Source) -> Dataset[ReportSample]:
    listed = list(listing.rows)
    _complete_patients(listed)
    _complete_views(listed)
    selection = Selection(source)
    # A row too damaged to have cells cannot show that `where` excludes it.
    rows = [row for row in listed if _is_blank(row) or selection.keeps(row.cells)]
    on_choice = selection.finish() if not all(map(_is_blank, listed)) else []
    index = _Index(listing, source, rows)
    for row in rows:
        try:
            index.add(row)
        except UserError as problem:
            index.dataset.skip(f"{row.origin}: {problem}".removeprefix(": "))
    dataset = index.finish()
    if source.where:
        dataset.counts["filtered_out"] = len(listed) - len(rows)
    dataset.notes += on_choice + _notes_on_splits(rows, source)
    return dataset


class _Index:
    def __init__(self, listing: Listing, source: Source, rows: list[Row]) -> None:
        self.dataset: Dataset[ReportSample] = Dataset(recount=count)
        self._source = source
        self._for_views = listing.for_views
        folders = [source.images] if source.images else listing.image_folders
        # An image of the same name beside the table may be another patient's.
        self._finder = ImageFinder(folders, moved=bool(source.images))
        self._kept: dict[Path, ReportSample] = {}
        self._drops: Counter[str] = Counter()
        self._stand_ins = 0
        self._shortened: list[str] = []
        self._shown = {_study(row) for row in rows if _view(row.cells["view"]) == "frontal"}
        """The studies that need no image of unknown view."""

    def add(self, row: Row) -> None:
        if row.fault:
            raise UserError(row.fault)
        text, is_shortened = chosen_text(row.cells, self._source.section)
        if is_shortened:
            self._shortened.append(row.origin)
        if not row.cells["image"]:
            self._omit("dropped_no_image", row, "names no image")
        elif not text:
            self._omit("dropped_no_text", row, f"empty report{self._section_in_words()}")
        elif drop := self._drop_for_view(row):
            self._drops[drop] += 1
        else:
            self._keep(row, _sample(row, self._finder.path_of(row.cells["image"]), text))

    def _drop_for_view(self, row: Row) -> str | None:
        view = _view(cell := row.cells["view"])
        if view is None:
            raise UserError(f"'view' is {cell!r}; write frontal, PA, AP, lateral or unknown")
        if view == "unknown":
            if _study(row) in self._shown:
                return "dropped_unknown_view"
            self._shown.add(_study(row))
            self._stand_ins += 1
        return "dropped_not_frontal" if view == "other" else None

    def _keep(self, row: Row, sample: ReportSample) -> None:
        if (earlier := self._kept.get(sample.path)) is None:
            image_size(sample.path)
            self._kept[sample.path] = sample
        elif _meaning(sample) == _meaning(earlier):
            self._omit("dropped_repeated", row, f"duplicate of {earlier.origin}")
        else:
            raise UserError(
                f"an earlier row says something else of {sample.path}: {earlier.origin}"
            )

    def _omit(self, drop: str, row: Row, cause: str) -> None:
        self._drops[drop] += 1
        self.dataset.omissions.append(f"{row.origin}: {cause}")

    def _section_in_words(self) -> str:
        section = self._source.section
        return f" (no {section})" if section in ("findings", "impression") else ""

    def finish(self) -> Dataset[ReportSample]:
        dataset, path = self.dataset, self._source.path
        dataset.samples = list(self._kept.values())
        dataset.counts = count(dataset.samples) | {name: self._drops[name] for name in _DROPS}
        dataset.omissions = list(dict.fromkeys(dataset.omissions))  # once for a study's images
        causes = _DROPS | {"dropped_no_text": _DROPS["dropped_no_text"] + self._section_in_words()}
        dataset.notes = [
            f"{path}: left out {n} {'entry' if n == 1 else 'entries'} with {causes[name]}"
            for name, n in self._drops.items()
        ]
        if self._stand_ins:
            advice = f"; to choose by view, {self._for_views}" * bool(self._for_views)
            dataset.notes.append(
                f"{path}: took the first image as frontal in {self._stand_ins} studies{advice}"
            )
        if self._shortened:
            dataset.notes.append(
                f"{path}: left out the text outside the findings and the impression in "
                f"{len(self._shortened)} of the entries, first at {self._shortened[0]}; "
                'section = "whole" keeps it'
            )
        return dataset


@lru_cache(maxsize=256)
def _view(cell: str) -> Literal["frontal", "other", "unknown"] | None:
    words = re.sub(r"[\W_]+", " ", folded(cell).replace(".", ""))
    if _OTHER_VIEW.search(words):
        return "other"
    if _LATERAL.search(words):  # "PA and lateral" names the examination, not this image
        return "unknown" if _FRONTAL.search(words) else "other"
    if not words or _FRONTAL.search(words):
        return "frontal"
    return "unknown" if words == UNKNOWN_VIEW else None


def _study(row: Row) -> tuple[str, str]:
    return row.cells["patient"], row.cells["study"] or row.cells["image"]


def _is_blank(row: Row) -> bool:
    return bool(row.fault) and not any(row.cells.values())


def _complete_patients(rows: list[Row]) -> None:
    """Give a row without a patient that of its study, so that a patient is always one group."""
    patients = defaultdict(set)
    for row in rows:
        if patient := row.cells["patient"]:
            if patient.endswith(".0") and patient[:-2].isdigit():  # from a column with gaps
                row.cells["patient"] = patient = patient[:-2]
            patients[row.cells["study"]].add(patient)
    of_study = {study: known.pop() for study, known in patients.items() if len(known) == 1}
    for row in rows:
        if row.cells["study"] and not row.cells["patient"]:
            row.cells["patient"] = of_study.get(row.cells["study"], "")


def _complete_views(rows: list[Row]) -> None:
    """Where other rows have a view, an empty cell does not say that the image is frontal."""
    if any(row.cells["view"] for row in rows):
        for row in rows:
            if not (row.cells["view"] or row.fault):
                row.cells["view"] = UNKNOWN_VIEW


def _sample(row: Row, path: Path, text: str) -> ReportSample:
    cells = row.cells
    if (normal := folded(cells["normal"])) not in _NORMAL:
        raise UserError(f"'normal' is {cells['normal']!r}; write yes or no, or leave it empty")
    group = cells["patient"] or cells["study"] or cells["image"].replace("\\", "/")
    if _ROUNDED_ID.fullmatch(group):
        raise UserError(f"a spreadsheet has rounded the id {group}; save that column as text")
    if not text.isprintable() and re.search("[\0\ud800-\udfff]", text):
        raise UserError("the report holds a code that is no character")
    others = {name: cell for name, cell in cells.items() if name not in TEXT_COLUMNS}
    return ReportSample(
        path, group, text, _NORMAL[normal], cells["study"], attributes=others, origin=row.origin
    )


def _meaning(sample: ReportSample) -> tuple[object, ...]:
    return sample.group, sample.report, sample.normal, sample.study


def _notes_on_splits(rows: list[Row], source: Source) -> list[str]:
    splits = {folded(row.cells.get("split", "")) for row in rows} - {""}
    if len(splits) < 2 or "split" in map(bare, source.where):
        return []
    return [
        f"{source.path}: all of the splits {some_of(splits)} are read; "
        'choose, as in where = { split = "train" }'
    ]
