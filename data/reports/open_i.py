"""The Indiana University collection as Open-i gives it: an XML file a study, packed or not."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from data.archives import tar_members
from data.browsing import folder_of, head, named
from data.dataset import Source
from data.reports import indiana
from data.reports.listing import UNKNOWN_VIEW, Listing, row
from data.tables import Row
from fedsilo_core.errors import UserError
from fedsilo_core.files import decode, parse_xml, read_xml

_ROOT = "eCitation"
_ARCHIVE = "nlmcxr_reports*gz"
_FILES_TO_TRY = 3


def holds(source: Source) -> bool:
    if fnmatchcase(source.path.name.lower(), _ARCHIVE):
        return True
    starts = (head(file, source.encoding) for file in _files(source.path)[:_FILES_TO_TRY])
    return any(f"<{_ROOT}" in start for start in starts) or bool(named(_ARCHIVE, source.path))


def read(source: Source) -> Listing:
    folder = folder_of(source.path)
    near = [folder, *(above for above in folder.parents[:2] if os.access(above, os.R_OK))]
    views = indiana.views(near[:2], source.encoding)
    documents = _documents(source)
    in_order = sorted(documents, key=lambda name: (len(name), name))  # 2.xml before 10.xml
    rows = (entry for name in in_order for entry in _rows(name, documents[name], views))
    homes = [home for pattern in ("nlmcxr_png", "images") for home in named(pattern, *near)]
    advice = "put indiana_projections.csv beside the reports"
    return Listing(rows, [*filter(Path.is_dir, homes), *near[:2]], advice)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".xml" else []
    inner = named("ecgen-radiology", path, *named("nlmcxr_reports", path))
    return named("*.xml", inner[0] if inner else path)


def _documents(source: Source) -> dict[str, Callable[[], Element]]:
    """How to parse each report, by its name. Unpacked files come before the archive."""
    if files := _files(source.path):
        return {str(file): partial(read_xml, file, source.encoding) for file in files}
    archives = named(_ARCHIVE, source.path) if source.path.is_dir() else [source.path]
    if not archives:
        raise UserError(f"{source.path} holds no XML reports")
    members = {f"{archives[0]}/{name}": data for name, data in tar_members(archives[0], ".xml")}

    def parse(name: str) -> Element:
        return parse_xml(decode(members[name], name, source.encoding), name)

    return {name: partial(parse, name) for name in members}


def _rows(name: str, parse: Callable[[], Element], views: Mapping[str, str]) -> Iterator[Row]:
    try:
        root = parse()
        if root.tag != _ROOT:
            raise UserError(f"{name}: not an Open-i report, which begins with <{_ROOT}>")
    except UserError as problem:
        yield row("", str(problem))
        return
    sections = {part.get("Label", "").lower(): _text(part) for part in root.iter("AbstractText")}
    mesh = ";".join(map(_text, root.iterfind("MeSH/major")))
    # The collection has one study of each patient.
    uid = next((element.get("id") for element in root.iter("uId")), None) or Path(name).stem
    uid = re.sub("^CXR", "", uid)
    for image in [element.get("id", "") for element in root.iter("parentImage")] or [""]:
        yield row(
            name,
            image=image and f"{image}.png",
            findings=sections.get("findings", ""),
            impression=sections.get("impression", ""),
            patient=uid,
            study=uid,
            view=views.get(image) or UNKNOWN_VIEW,
            normal=indiana.normal_by_mesh(mesh),
            mesh=mesh,
        )


def _text(element: Element) -> str:
    return " ".join("".join(element.itertext()).split())
