"""What each format tells of an image before any pixel is decoded, and how it refuses one."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fedsilo_core.errors import UserError

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
CUT_SHORT = "the file is cut short"
TOO_MANY_PIXELS = f"the image has more than the limit of {MAX_PIXELS:,} pixels"
_DICOM_MARK = slice(128, 132)
START_BYTES = _DICOM_MARK.stop
"""Enough of a file to tell its format."""


class UnreadableImage(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path = path


class Refused(Exception):
    """A cause in our own words. A library's words could quote the file, and so a patient."""


class Header(NamedTuple):
    width: int
    height: int
    decode: Callable[[BinaryIO], np.ndarray]
    """The whole file → [H, W] or [H, W, channels] of any depth, where larger is brighter."""
    orientation: int = 1
    """EXIF's number for the turn that the decoded pixels still need."""


def has_dicom_mark(start: bytes) -> bool:
    return start[_DICOM_MARK] == b"DICM"
