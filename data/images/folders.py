"""The images in a folder, among whatever else has gathered there."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from data.dataset import Dataset, Sample
from data.images.header import START_BYTES, UnreadableImage, has_dicom_mark
from data.images.reader import DICOM_SUFFIXES, image_size
from fedsilo_core.errors import UserError
from fedsilo_core.files import naming_unreadable

IMAGE_SUFFIXES = DICOM_SUFFIXES | {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".bmp", ".webp"}
MAX_FOLDER_DEPTH = 32
_LEFT_BY_SYSTEMS = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found", "dicomdir"}
)


def find_images(folder: Path) -> list[Path]:
    """All images below a folder, in the same order on every system. Links are followed."""
    with naming_unreadable(folder):
        return list(_walk(folder, set(), MAX_FOLDER_DEPTH)) if folder.is_dir() else []


def _walk(folder: Path, visited: set[Path], depth_left: int) -> Iterator[Path]:
    if depth_left < 0:
        raise UserError(f"{folder} is nested deeper than the limit of {MAX_FOLDER_DEPTH} folders")
    if (real := folder.resolve()) in visited:
        return
    visited.add(real)
    with os.scandir(folder) as listing:  # macOS stores Hangul and accents decomposed
        entries = sorted(listing, key=lambda e: (unicodedata.normalize("NFC", e.name), e.name))
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _LEFT_BY_SYSTEMS:
            continue
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, visited, depth_left - 1)
        elif path.suffix.lower() in IMAGE_SUFFIXES or (entry.is_file() and _is_bare_dicom(path)):
            yield path


def _is_bare_dicom(path: Path) -> bool:
    """Archives call their files `IM0001`, or by an identifier such as `1.2.840.5`."""
    if path.suffix[1:].isalpha():
        return False
    with path.open("rb", buffering=0) as file:
        return has_dicom_mark(file.read(START_BYTES))


def read_unlabelled(folder: Path, *, strict: bool = True) -> Dataset[Sample]:
    """Unless `strict`, too many bad images are no refusal, and the caller sees them all."""
    dataset: Dataset[Sample] = Dataset()
    for path in find_images(folder):
        try:
            image_size(path)
            dataset.samples.append(Sample(path, group=str(path)))
        except UnreadableImage as problem:
            dataset.skip(str(problem))
    dataset.counts = dataset.recount(dataset.samples)
    if strict:
        dataset.require_usable(folder)
    return dataset
