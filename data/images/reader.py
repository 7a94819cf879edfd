"""From a file of any format to upright 8-bit RGB. Its content tells the format, not its name."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from data.dataset import MISSING
from data.images import pictures
from data.images.header import (
    MAX_FILE_BYTES,
    MAX_PIXELS,
    START_BYTES,
    TOO_MANY_PIXELS,
    Header,
    Refused,
    UnreadableImage,
    has_dicom_mark,
)
from data.images.tones import to_eight_bits

DICOM_SUFFIXES = frozenset({".dcm", ".dicom", ".ima"})
# For each EXIF orientation: whether rows and columns swap, and which axes are then reversed.
_TURNS: dict[int, tuple[bool, tuple[int, ...]]] = {
    1: (False, ()),
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}
_BUFFER_BYTES = 4096  # stated, since a network disk would choose a megabyte for each header


def image_size(path: Path) -> tuple[int, int]:
    """Upright width and height, without decoding. A file that was cut short is refused."""
    with _opened(path) as (_, header):
        size = header.width, header.height
        return size[::-1] if _TURNS[header.orientation][0] else size


def read_image(path: Path) -> Tensor:
    """Upright RGB, uint8 [3, H, W]. Channels are last in memory, where resizing is fastest."""
    with _opened(path) as (file, header):
        file.seek(0)
        pixels = np.atleast_3d(header.decode(file))
        if pixels.shape[:2] != (header.height, header.width):
            raise Refused("the pixels are not of the size that the header states")
    without_alpha = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    swapped, reversed_axes = _TURNS[header.orientation]
    pixels = to_eight_bits(without_alpha)
    pixels = np.flip(pixels.swapaxes(0, 1) if swapped else pixels, reversed_axes)
    if pixels.shape[2] == 1:
        pixels = np.stack([pixels[..., 0]] * 3, axis=2)
    if min(pixels.strides) < 0 or not (pixels.flags.c_contiguous and pixels.flags.writeable):
        pixels = pixels.copy()
    return torch.from_numpy(pixels).permute(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, Header]]:
    try:
        size = _file_size(path)
        with path.open("rb", buffering=_BUFFER_BYTES) as file:
            header = _header(path, file, size)
            if header.width * header.height > MAX_PIXELS:
                raise Refused(TOO_MANY_PIXELS)
            if min(header.width, header.height) < 1:
                raise Refused("the image has no pixels")
            yield file, header
    except (MemoryError, ImportError):  # no fault of this file
        raise
    except Exception as error:  # on damaged bytes, decoders raise errors of every kind
        raise UnreadableImage(path, _cause(error)) from None


def _file_size(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Refused("not a file")
    if status.st_size > MAX_FILE_BYTES:
        raise Refused(f"the file is larger than the limit of {MAX_FILE_BYTES / 2**30:g} GiB")
    if not status.st_size:
        raise Refused("the file is empty")
    return status.st_size


def _header(path: Path, file: BinaryIO, size: int) -> Header:
    start = file.read(START_BYTES)
    file.seek(0)
    # A DICOM file may begin with anything, even with a TIFF header.
    if not has_dicom_mark(start):
        if header := pictures.read_header(file, start, size):
            return header
        if path.suffix.lower() not in DICOM_SUFFIXES:
            raise Refused("not a readable image: expected JPEG, PNG, TIFF, BMP, WebP or DICOM")
    from data.images import dicom  # pydicom is slow to import

    return dicom.read_header(file, size)


def _cause(error: Exception) -> str:
    if isinstance(error, Refused):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MISSING
    if isinstance(error, OSError) and error.strerror:
        return f"cannot read the image ({error.strerror})"
    return "not a readable image: its data is damaged"
