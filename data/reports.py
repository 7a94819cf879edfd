"""Radiographs with their reports, from a CSV table with a row an image.

The text is the `report` cell or, where that is empty, the `findings` followed by the `impression`.
Only frontal views are used, and a row that gives no view is taken as frontal.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from data.dataset import Dataset, Sample, Source
from data.images import image_size
from data.partition import notes_on_groups
from data.tables import Columns, Row, read_table
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.seeds import derive_seed

_TEXT_COLUMNS = ("report", "findings", "impression")
_COLUMNS: Columns = {
    "image": (
        *("imagepath", "imgpath", "imagefile", "imagefilename", "imagename"),
        *("filepath", "path", "filename"),
    ),
    "report": ("reporttext",),
    "findings": (),
    "impression": ("impressions",),
    "patient": ("patientid", "subjectid", "subject", "patientnumber", "mrn"),
    "study": ("studyid", "studyinstanceuid", "studyuid", "accessionnumber", "accession"),
    "view": ("viewposition", "projection", "frontallateral"),
    "normal": ("isnormal",),
}
_FRONTAL = re.compile(r"\b(frontal|front|pa|ap|postero ?anterior|antero ?posterior)\b")
_OTHER_VIEW = re.compile(r"\b(lateral|lat|side|[lr]?l|oblique|[lr][ap]o|decubitus|axial|coronal)\b")
_TRUTHS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "normal"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", "abnormal"), False),
    "": None,
}
_DROPS = {
    "dropped_no_image": "name no image",
    "dropped_no_text": "have no report text",
    "dropped_not_frontal": "are not frontal views (frontal, PA or AP)",
    "dropped_repeated": "repeat an earlier row",
}


@dataclass(frozen=True, eq=False)
class ReportSample(Sample):
    """Its `group` is the patient, else the study, else the image."""

    report: str
    normal: bool | None
    """None when the table does not say."""
    study: str = ""

    def label_names(self) -> list[str]:
        return ["normal" if self.normal else "abnormal"]


def recognise(source: Source) -> str | None:
    """The name of the report format that `source` has, if any."""
    return "csv" if source.path.suffix.lower() in (".csv", ".tsv") else None


def read_reports(source: Source, *, strict: bool = True) -> Dataset[ReportSample]:
    """Image paths are relative to the table. Rows that the rule leaves out are counted."""
    path = source.path
    dataset: Dataset[ReportSample] = Dataset(recount=_recount)
    drops: Counter[str] = Counter()
    kept: dict[Path, ReportSample] = {}
    for row in _read_rows(source):
        try:
            if row.overflows:
                raise UserError("more cells than the header has; put the text in quotation marks")
            if drop := _reason_to_drop(row):
                drops[drop] += 1
            elif (sample := _sample(row, path.parent)).path not in kept:
                image_size(sample.path)
                kept[sample.path] = sample
            elif _meaning(sample) == _meaning(kept[sample.path]):
                drops["dropped_repeated"] += 1
            else:
                raise UserError(f"an earlier row says something else of {sample.path}")
        except UserError as problem:
            dataset.skip(f"{path}, line {row.line}: {problem}")

    dataset.samples = list(kept.values())
    dataset.counts = _counts(dataset.samples) | {name: drops[name] for name in _DROPS}
    dataset.notes = [f"{path}: left out {n} rows that {_DROPS[name]}" for name, n in drops.items()]
    if not strict:
        return dataset
    if drops and not kept and not dataset.skipped:
        raise UserError("; ".join([*dataset.notes, "no row is left"]))
    dataset.require_usable(path)
    return dataset


def split_by_group(
    dataset: Dataset[ReportSample], share: float
) -> tuple[Dataset[ReportSample], Dataset[ReportSample]]:
    """Training and validation data, the latter with `share` of the patients and at least one.

    The choice depends on their identifiers alone. Drops and problems stay with the first half.
    """
    groups = sorted({s.group for s in dataset.samples}, key=lambda g: derive_seed("split", g))
    if len(groups) < 2:
        raise UserError("the images of one patient cannot be split; give the site a `val` table")
    held_out = set(groups[: min(max(round(share * len(groups)), 1), len(groups) - 1)])
    train = [sample for sample in dataset.samples if sample.group not in held_out]
    val = [sample for sample in dataset.samples if sample.group in held_out]
    drops = {name: dataset.counts.get(name, 0) for name in _DROPS}
    unnamed = notes_on_groups(dataset.samples)
    unit = "groups" if unnamed else "patients"
    note = f"held out {len(held_out)} of {len(groups)} {unit} for validation"
    notes = [*dataset.notes, note, *unnamed]
    return (
        Dataset(train, _recount(train) | drops, list(dataset.problems), notes, dataset.skipped),
        Dataset(val, _recount(val) | dict.fromkeys(drops, 0)),
    )


def _read_rows(source: Source) -> list[Row]:
    if source.format not in (None, "csv"):
        raise UserError(f"{source.path}: {unknown_name('report format', source.format, ['csv'])}")
    if source.path.is_dir():
        raise UserError(f"{source.path} is a folder; name the CSV file of images and reports")
    table = read_table(source.path, _COLUMNS)
    if not set(table.header) & set(_TEXT_COLUMNS):
        raise UserError(
            f"{source.path} needs a column 'report', or 'findings' and 'impression'; "
            f"it has {', '.join(table.header)}"
        )
    return table.rows


def _reason_to_drop(row: Row) -> str | None:
    if not row.cells["image"]:
        return "dropped_no_image"
    if not _text(row):
        return "dropped_no_text"
    view = re.sub(r"[\W_]+", " ", _folded(row.cells["view"]).replace(".", ""))
    if not view or _FRONTAL.search(view):
        return None
    if _OTHER_VIEW.search(view):
        return "dropped_not_frontal"
    raise UserError(f"'view' is {row.cells['view']!r}; write frontal, PA, AP, lateral or oblique")


def _folded(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).lower()


def _text(row: Row) -> str:
    """Line breaks stay, since one may end a statement."""
    report, findings, impression = (_tidy(row.cells[name]) for name in _TEXT_COLUMNS)
    if impression and findings[-1:].isalnum():
        findings += "."  # or a negation would run on into the impression
    return report or f"{findings} {impression}".strip()


def _tidy(cell: str) -> str:
    return "\n".join(" ".join(line.split()) for line in cell.splitlines() if line.strip())


def _sample(row: Row, folder: Path) -> ReportSample:
    cells = row.cells
    image = cells["image"].replace("\\", "/")
    if (normal := _folded(cells["normal"])) not in _TRUTHS:
        raise UserError(f"'normal' is {cells['normal']!r}; write yes or no, or leave it empty")
    group = cells["patient"] or cells["study"] or image
    others = {name: cell for name, cell in cells.items() if name not in _TEXT_COLUMNS}
    return ReportSample(
        folder / image, group, _text(row), _TRUTHS[normal], cells["study"], attributes=others
    )


def _meaning(sample: ReportSample) -> tuple[object, ...]:
    return sample.group, sample.report, sample.normal, sample.study


def _recount(samples: list[ReportSample]) -> dict[str, int]:
    return _counts(samples) | {"normal": sum(bool(sample.normal) for sample in samples)}


def _counts(samples: list[ReportSample]) -> dict[str, int]:
    """The images of one study share one report."""
    return {
        "images": len(samples),
        "reports": len({(s.group, s.study or s.path, s.report) for s in samples}),
        "patients": len({s.group for s in samples}),
    }
