"""MIMIC-CXR's layout: `files/p10/pPATIENT/sSTUDY/IMAGE.jpg` or `.dcm`, and `sSTUDY.txt` beside.

The folders say which studies there are, so a part of the collection reads as well as the whole.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from zipfile import ZipFile

from data.archives import open_zip, zip_member
from data.browsing import folder_of, named
from data.dataset import Source
from data.reports.listing import UNKNOWN_VIEW, Listing, row
from data.reports.sections import cut, unwrapped
from data.tables import Columns, Row, read_table
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DOCUMENT_BYTES, decode, read_text

_METADATA = "*metadata.csv*"
_SPLITS = "*split.csv*"
_ARCHIVE = "mimic-cxr-reports*.zip"
_IDS: Columns = {"dicomid": (), "studyid": (), "subjectid": ()}
_REPORT = re.compile(r"(?:^|/)p(\d+)/s(\d+)\.txt$", re.IGNORECASE)
_IMAGE = re.compile(r"/p(\d+)/s(\d+)/([^./][^/]*)\.(?:jpe?g|png|dcm)$", re.IGNORECASE)


@dataclass(slots=True)
class _Study:
    origin: str = ""
    read_report: Callable[[], str] = str
    images: dict[str, str] = field(default_factory=dict)
    """Paths, by the id that the tables use."""


Studies = dict[tuple[str, str], _Study]
"""By patient and study."""


def holds(source: Source) -> bool:
    folder = folder_of(source.path)
    if source.path != folder and not source.path.name.lower().startswith("mimic-cxr-"):
        return False
    layouts = ("files/p[0-9]*/p[0-9]*", "p[0-9]*/p[0-9]*", "p[0-9]*")
    has_studies = any(next(folder.glob(f"{layout}/s[0-9]*"), None) for layout in layouts)
    return has_studies or bool(named(_ARCHIVE, folder))


def read(source: Source) -> Listing:
    advice = "put mimic-cxr-2.0.0-metadata.csv.gz beside the folder `files`"
    return Listing(_rows(source), [folder_of(source.path)], advice)


def views(folders: Iterable[Path], encoding: str | None) -> dict[str, str]:
    """By image id, if one of the folders has the metadata table."""
    return {cells["dicomid"]: _view(cells) for cells in _table(_METADATA, folders, encoding)}


def _rows(source: Source) -> Iterator[Row]:
    folder = folder_of(source.path)
    roots = [folder, *filter(None, [source.images])]
    near = [*roots, *(up for root in roots for up in _levels_above(root))]
    studies = _walk(folder, source)
    view_of = {}
    for cells in _table(_METADATA, near, source.encoding):
        view_of[cells["dicomid"]] = _view(cells)
        study = studies.get((cells["subjectid"], cells["studyid"]))
        if study and study.images and cells["dicomid"] not in study.images:
            other = Path(next(iter(study.images.values())))  # so that it is reported as missing
            study.images[cells["dicomid"]] = f"{other.parent}/{cells['dicomid']}{other.suffix}"
    splits = {c["studyid"]: c.get("split", "") for c in _table(_SPLITS, near, source.encoding)}

    with ExitStack() as stack:
        if not any(study.origin for study in studies.values()):
            if not (archives := named(_ARCHIVE, *near)):
                raise UserError(
                    f"{folder} holds no reports: put mimic-cxr-reports.zip in it, or name the "
                    "reports' folder as `path` and this one as `images`"
                )
            _add_packed(studies, stack.enter_context(open_zip(archives[0])), source.encoding)
        for (patient, name), study in sorted(studies.items()):
            cells = {"patient": patient, "study": name}
            cells |= {"split": splits.get(name, "")} if splits else {}
            yield from _study_rows(study, cells, view_of, source)


def _levels_above(folder: Path) -> Iterator[Path]:
    """Up to the collection's root, from `files`, `files/p10` or a patient's folder."""
    while re.fullmatch(r"files|p\d+", folder.name):
        yield (folder := folder.parent)


def _walk(folder: Path, source: Source) -> Studies:
    studies: Studies = defaultdict(_Study)
    for root in dict.fromkeys((folder, source.images or folder)):
        visited = set()
        for parent, folders, names in os.walk(root, followlinks=True):
            if os.path.islink(parent):  # noqa: PTH114 - paths are slow to make
                if (real := os.path.realpath(parent)) in visited:
                    folders.clear()
                    continue
                visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (f"{parent}/{name}" for name in sorted(names)):
                if root == (source.images or folder) and (found := _IMAGE.search(path)):
                    studies[found[1], found[2]].images[found[3]] = path  # a JPEG over its DICOM
                elif root == folder and (found := _REPORT.search(path)):
                    study = studies[found[1], found[2]]
                    study.origin = path
                    study.read_report = partial(_read_report, path, source.encoding)
    return studies


def _read_report(path: str, encoding: str | None) -> str:
    return read_text(Path(path), encoding, MAX_DOCUMENT_BYTES)


def _add_packed(studies: Studies, archive: ZipFile, encoding: str | None) -> None:
    def read_member(name: str) -> str:
        return decode(zip_member(archive, name), f"{archive.filename}/{name}", encoding)

    for name in archive.namelist():
        if found := _REPORT.search(name):
            study = studies[found[1], found[2]]
            study.origin = f"{archive.filename}/{name}"
            study.read_report = partial(read_member, name)


def _study_rows(
    study: _Study, cells: dict[str, str], view_of: dict[str, str], source: Source
) -> Iterator[Row]:
    if not study.images:
        yield row(study.origin, **cells)
        return
    try:
        text = _sections(study.read_report(), whole=source.section == "whole")
    except UserError as problem:
        yield row("", str(problem), **cells)
        return
    for name, path in study.images.items():
        view = view_of.get(name) or _view_in_header(path)
        yield row(study.origin or path, image=path, view=view, **cells, **text)


def _sections(text: str, *, whole: bool) -> dict[str, str]:
    final = text.partition("FINAL REPORT")[2] or text  # a wet read or an addendum may come first
    if whole:
        return {"report": unwrapped(final)}
    findings, impression = cut(final)
    return {"findings": unwrapped(findings), "impression": unwrapped(impression)}


def _table(pattern: str, folders: Iterable[Path], encoding: str | None) -> Iterator[dict[str, str]]:
    for path in named(pattern, *folders)[:1]:
        columns = {**_IDS, "viewposition": (), "viewcodesequencecodemeaning": ()}
        for entry in read_table(Source(path=path, encoding=encoding), columns).rows:
            if entry.fault:
                raise UserError(f"{entry.origin}: {entry.fault}")
            yield entry.cells


def _view(cells: dict[str, str]) -> str:
    meaning = cells["viewcodesequencecodemeaning"]  # which may also be a posture, such as Erect
    names_a_view = re.search("terior|lateral", meaning)
    return cells["viewposition"] or (meaning if names_a_view else UNKNOWN_VIEW)


def _view_in_header(path: str) -> str:
    if not path.lower().endswith(".dcm"):
        return UNKNOWN_VIEW
    from data.images import dicom  # pydicom is slow to import

    return dicom.view_position(path) or UNKNOWN_VIEW
