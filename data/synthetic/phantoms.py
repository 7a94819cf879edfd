"""The synthetic chest data of `demo-captioning`: three hospitals and a target."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from data.synthetic.chest import Finding, Name, Scanner, draw_phantom
from data.synthetic.wording import NAMES, write_report
from fedsilo_core.seeds import generator

TARGET = "target"
_SITE_SPLITS = {"train": 300, "val": 60}
_TARGET_IMAGES = 100
_RETURNING_SHARE = 0.25


@dataclass(frozen=True)
class Hospital:
    scanner: Scanner
    healthy: float
    """The share of studies with no finding."""
    prevalence: tuple[float, float, float, float, float]
    """Among the others: cardiomegaly, consolidation, nodule, effusion and pneumothorax."""


HOSPITALS = {
    "cardiac": Hospital(Scanner(gamma=1.15, noise=0.01), 0.15, (0.6, 0.3, 0.3, 0.5, 0.25)),
    "emergency": Hospital(
        Scanner(gamma=0.95, white=0.9, noise=0.035, vignette=0.25, ribs=0.08),
        0.15,
        (0.25, 0.5, 0.3, 0.35, 0.55),
    ),
    "screening": Hospital(
        Scanner(gamma=0.85, black=0.1, ribs=0.03), 0.3, (0.35, 0.35, 0.6, 0.3, 0.3)
    ),
    TARGET: Hospital(
        Scanner(gamma=1.05, black=0.08, white=0.88, noise=0.025, vignette=0.15, ribs=0.07),
        0.2,
        (0.4, 0.45, 0.35, 0.4, 0.35),
    ),
}
SITES = tuple(name for name in HOSPITALS if name != TARGET)


@dataclass(frozen=True)
class Study:
    """`draw_phantom` makes its image and its true boxes from these and the hospital's scanner."""

    patient: str
    visit: int
    findings: tuple[Finding, ...]
    report: str
    normal: bool


def studies(hospital: str, split: str, count: int) -> Iterator[Study]:
    """Always the same, in the order of the split's table. No patient is in two splits."""
    rng = generator("phantoms", hospital, split)
    number = visit = 0
    for _ in range(count):
        returns = number > 0 and rng.random() < _RETURNING_SHARE
        number, visit = (number, visit + 1) if returns else (number + 1, 1)
        findings = _findings(HOSPITALS[hospital], rng)
        patient = f"{hospital}-{split}-{number:03}"
        yield Study(patient, visit, findings, write_report(findings, rng), normal=not findings)


def write_phantoms(folder: Path) -> None:
    """`SITE/{train,val}.csv` with their images, `target/test.csv` and `target/unlabelled/`."""
    for site in SITES:
        for split, count in _SITE_SPLITS.items():
            write_table(folder, site, split, studies(site, split, count))
    write_table(folder, TARGET, "test", studies(TARGET, "test", _TARGET_IMAGES))
    for study in studies(TARGET, "unlabelled", _TARGET_IMAGES):
        _write_image(folder, TARGET, "unlabelled", study)


def _findings(hospital: Hospital, rng: np.random.Generator) -> tuple[Finding, ...]:
    if rng.random() < hospital.healthy:
        return ()
    names: list[Name] = []
    while not names:
        names = [n for n, p in zip(NAMES, hospital.prevalence, strict=True) if rng.random() < p]
    return tuple(
        Finding(
            name,
            None if name == "cardiomegaly" else "left" if rng.random() < 0.5 else "right",
            "small" if rng.random() < 0.5 else "large",
        )
        for name in names
    )


def write_table(folder: Path, hospital: str, split: str, listed: Iterable[Study]) -> None:
    """`HOSPITAL/SPLIT.csv`, with the images in `HOSPITAL/SPLIT/`."""
    rows = [("image", "patient", "normal", "report")]
    for study in listed:
        image = _write_image(folder, hospital, split, study)
        rows.append((image, study.patient, "yes" if study.normal else "no", study.report))
    with (folder / hospital / f"{split}.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _write_image(folder: Path, hospital: str, split: str, study: Study) -> str:
    """Returns its path from the hospital's folder."""
    scanner = HOSPITALS[hospital].scanner
    phantom = draw_phantom(study.findings, scanner, patient=study.patient, visit=study.visit)
    name = f"{split}/{study.patient}-{study.visit}.png"
    (folder / hospital / split).mkdir(parents=True, exist_ok=True)
    Image.fromarray(phantom.pixels).save(folder / hospital / name, compress_level=0)
    return name
