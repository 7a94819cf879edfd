"""Writes the same synthetic studies in each report format."""

import csv
import gzip
import io
import json
import random
import tarfile
import textwrap
import zipfile
from dataclasses import dataclass
from functools import cache, partial
from xml.sax.saxutils import escape

import openpyxl
from PIL import Image

_WORDS = ("lungs", "clear", "no", "effusion,", "흉수", "<5", "mm;", "R&L", '"round"', "é", "a|b")
_HEADER = ["image", "patient", "view", "findings", "impression"]


@dataclass(frozen=True)
class Study:
    patient: int
    findings: str
    impression: str
    views: tuple[str, ...]

    def images(self):
        return [(f"{self.patient}_IM-{n}", view) for n, view in enumerate(self.views)]


def random_studies(seed):
    """The frontal image comes first, as the formats without views assume."""
    rng = random.Random(seed)

    def text():
        return (
            " ".join(rng.choices(_WORDS, k=rng.randint(1, 30))) + "." if rng.random() < 0.75 else ""
        )

    views = [(), ("PA",), ("AP", "LATERAL"), ("PA", "LL", "LL")]
    return [Study(n, text(), text(), rng.choice(views)) for n in rng.sample(range(1, 999), 12)]


@cache
def _png():
    Image.new("L", (8, 8)).save(content := io.BytesIO(), "png")
    return content.getvalue()


def put(path, content=None):
    """Text or bytes; by default, an image."""
    content = _png() if content is None else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_csv(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_table(folder, studies, suffix):
    rows = []
    for study in studies:
        for name, view in study.images():
            put(folder / f"{name}.png")
            rows.append([f"{name}.png", study.patient, view, study.findings, study.impression])
    path = folder / f"table.{suffix}"
    if suffix == "xlsx":
        return write_workbook(path, export=[_HEADER, *rows])
    if suffix == "jsonl":
        return put(path, "\n".join(json.dumps(dict(zip(_HEADER, r, strict=True))) for r in rows))
    return put(path, as_csv([_HEADER, *rows], "\t" if suffix == "tsv" else ","))


def write_indiana(folder, studies):
    reports = [[s.patient, "Xray Chest", s.findings, s.impression] for s in studies]
    images = [[s.patient, f"{n}.dcm.png", view] for s in studies for n, view in s.images()]
    for _, name, _ in images:
        put(folder / "images/images_normalized" / name)
    header = ["uid", "image", "findings", "impression"]
    put(folder / "indiana_reports.csv", as_csv([header, *reports]))
    put(folder / "indiana_projections.csv", as_csv([["uid", "filename", "projection"], *images]))
    return folder


def write_open_i(folder, studies, packed=False):
    files = {"ecgen-radiology/._1.xml": "\0\5\26\7"}
    for study in studies:
        names = [put(folder / f"NLMCXR_png/CXR{name}.png").stem for name, _ in study.images()]
        files[f"ecgen-radiology/{study.patient}.xml"] = (
            f'<?xml version="1.0" encoding="utf-8"?>\n<eCitation><uId id="CXR{study.patient}"/>'
            '<Abstract><AbstractText Label="INDICATION">Cough.</AbstractText>'
            f'<AbstractText Label="FINDINGS">{escape(study.findings)}</AbstractText>'
            f'<AbstractText Label="IMPRESSION">{escape(study.impression)}</AbstractText></Abstract>'
            + "".join(f'<parentImage id="{name}"/>' for name in names)
            + "</eCitation>"
        )
    for name, text in files.items():
        put(folder / (".unpacked" if packed else "") / name, text)
    if packed:
        with tarfile.open(folder / "NLMCXR_reports.tgz", "w:gz") as archive:
            archive.add(folder / ".unpacked/ecgen-radiology", "ecgen-radiology")
    return folder


def write_r2gen(folder, studies):
    splits = {"train": [], "val": [], "test": []}
    for number, study in enumerate(studies):
        paths = [f"CXR{study.patient}_IM/{name}.png" for name, _ in study.images()]
        for path in paths:
            put(folder / "images" / path)
        entry = {"id": f"CXR{study.patient}_IM", "report": study.findings, "image_path": paths}
        splits[list(splits)[number % 3]].append(entry)
    return put(folder / "annotation.json", json.dumps(splits))


def write_mimic(folder, studies, packed=False):
    reports, metadata = {}, [["dicom_id", "subject_id", "study_id", "ViewPosition"]]
    splits = [["dicom_id", "study_id", "subject_id", "split"]]
    for number, study in enumerate(studies):
        place = f"files/p10/p{study.patient}/s{5000 + number}"
        parts = {"INDICATION": "Cough.", "FINDINGS": study.findings, "IMPRESSION": study.impression}
        paragraphs = [textwrap.fill(f"{k}:  {v}", 50) for k, v in parts.items() if v]
        text = "\n\n".join(["WET READ: ___\nNew edema.\n       FINAL REPORT", *paragraphs])
        reports[f"{place}.txt"] = text.replace("\n", "\n ")
        for name, view in study.images():
            put(folder / place / f"{name}.png")
            metadata.append([name, study.patient, 5000 + number, view])
            splits.append([name, 5000 + number, study.patient, ("train", "validate")[number % 2]])
    for name, rows in {"metadata": metadata, "split": splits}.items():
        put(folder / f"mimic-cxr-2.0.0-{name}.csv.gz", gzip.compress(as_csv(rows).encode()))
    if packed:
        with zipfile.ZipFile(folder / "mimic-cxr-reports.zip", "w") as archive:
            for name, text in reports.items():
                archive.writestr(name, text)
    else:
        for name, text in reports.items():
            put(folder / name, text)
    return folder


WRITERS = {
    **{kind: partial(write_table, suffix=kind) for kind in ("csv", "tsv", "jsonl", "xlsx")},
    "indiana-csv": write_indiana,
    "open-i": write_open_i,
    "open-i packed": partial(write_open_i, packed=True),
    "r2gen": write_r2gen,
    "mimic-cxr": write_mimic,
    "mimic-cxr packed": partial(write_mimic, packed=True),
}
