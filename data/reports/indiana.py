"""The Indiana University collection as two CSV files: one of reports, and one of images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from data.browsing import folder_of, named
from data.dataset import Source
from data.reports.listing import UNKNOWN_VIEW, Listing, row
from data.tables import Columns, Row, read_table
from fedsilo_core.errors import UserError

REPORTS = "indiana_reports*.csv"
PROJECTIONS = "indiana_projections*.csv"
_REPORT_COLUMNS: Columns = {"uid": (), "findings": (), "impression": (), "mesh": ()}
_IMAGE_COLUMNS: Columns = {"uid": (), "filename": (), "projection": ()}


def holds(source: Source) -> bool:
    folder = folder_of(source.path)
    tables = named(REPORTS, folder), named(PROJECTIONS, folder)
    if source.path == folder:
        return any(tables)
    # Alone, a file of that name may be somebody's own merger of the two.
    return all(tables) and source.path in (*tables[0], *tables[1])


def read(source: Source) -> Listing:
    folder = folder_of(source.path)
    reports = _rows(_table(source, REPORTS), source.encoding, _REPORT_COLUMNS)
    images = _rows(_table(source, PROJECTIONS), source.encoding, _IMAGE_COLUMNS)
    homes = ("images/images_normalized", "images_normalized", "images", "")
    return Listing(_joined(reports, images), [folder / home for home in homes])


def views(folders: Iterable[Path], encoding: str | None) -> dict[str, str]:
    """By Open-i's name of each image, if one of the folders has the table of images."""
    return {
        "CXR" + image.cells["filename"].partition(".")[0]: image.cells["projection"]
        for path in named(PROJECTIONS, *folders)[:1]
        for image in _rows(path, encoding, _IMAGE_COLUMNS)
    }


def normal_by_mesh(terms: str) -> str:
    return {"normal": "yes", "no indexing": "", "": ""}.get(terms.lower(), "no")


def _table(source: Source, pattern: str) -> Path:
    found = named(pattern, folder := folder_of(source.path))
    if source.path in found:
        return source.path
    if len(found) != 1:
        name = pattern.replace("*", "")
        raise UserError(f"{folder} should hold one {name}, and has {len(found)}")
    return found[0]


def _rows(path: Path, encoding: str | None, columns: Columns) -> Iterable[Row]:
    table = read_table(Source(path=path, encoding=encoding), columns)
    if missing := [name for name in columns if name not in (*table.header, "mesh")]:
        raise UserError(f"{path} lacks the column '{missing[0]}'")
    return table.rows


def _joined(reports: Iterable[Row], images: Iterable[Row]) -> Iterator[Row]:
    """The collection has one study of each patient."""
    by_study = defaultdict(list)
    for image in images:
        by_study[_uid(image)].append(image)
    unreported = dict(by_study)
    for report in reports:
        uid = _uid(report)
        unreported.pop(uid, None)
        normal = normal_by_mesh(report.cells["mesh"])
        study = report.cells | {"patient": uid, "study": uid, "normal": normal, "report": ""}
        if uid not in by_study:  # here `image` is the name of the examination
            yield row(report.origin, report.fault, **study | {"image": ""})
        for image in by_study.get(uid, ()):
            culprit = image if image.fault else report
            yield row(culprit.origin, culprit.fault, **study | _image_cells(image))
    for uid, orphans in unreported.items():
        for image in orphans:
            yield row(image.origin, image.fault, patient=uid, study=uid, **_image_cells(image))


def _uid(entry: Row) -> str:
    return entry.cells["uid"].removesuffix(".0").lstrip("0")


def _image_cells(image: Row) -> dict[str, str]:
    return {"image": image.cells["filename"], "view": image.cells["projection"] or UNKNOWN_VIEW}
