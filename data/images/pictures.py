"""Every format but DICOM.

Indexing reads the header of every image, and nearly all are JPEG or PNG. So these two are parsed
here, from a few bytes at either end, and decoded straight into an array, at any depth. Pillow
reads the rest.
"""

import logging
import mmap
import os
import re
import struct
import warnings
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from data.images.header import CUT_SHORT, TOO_MANY_PIXELS, Header, Refused
from data.images.tones import to_eight_bits

_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_JPEG_FRAMES = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # F7 is JPEG-LS
_JPEG_EXIF, _JPEG_SCAN, _JPEG_MARK = 0xE1, 0xDA, 0xFF
_JPEG_SEGMENT, _MOST_PADDING = re.compile(rb"\xff[^\x00\xff]"), 2**16
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_PILLOW_FORMATS = ("TIFF", "BMP", "WEBP", "GIF", "JPEG")
_TIFF = ExifTags.Base
_WHITE_IS_ZERO = 0

# These are about colour profiles and metadata, which are not used, and about our own limit.
logging.getLogger("imagecodecs").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_header(file: BinaryIO, start: bytes, size: int) -> Header | None:
    """None for a file of none of these formats."""
    try:
        if start.startswith(_JPEG_START):
            return _jpeg_header(file)
        if start.startswith(_PNG_START):
            return _png_header(file)
        return _other_header(file, start, size)
    except struct.error:
        raise Refused(CUT_SHORT) from None
    except Image.DecompressionBombError:
        raise Refused(TOO_MANY_PIXELS) from None


def _jpeg_header(file: BinaryIO) -> Header:
    width, height, channels, exif, scan = jpeg_segments(file)
    _require_ending(file, _JPEG_END, scan)
    decode = {1: _decode_grey_jpeg, 3: _decode_colour_jpeg}.get(channels, _decode_with_pillow)
    return Header(width, height, decode, _orientation(exif))


def jpeg_segments(file: BinaryIO) -> tuple[int, int, int, bytes, int]:
    """Width, height, channels, EXIF and where the pixels start (ITU-T T.81, annex B)."""
    width = height = channels = marker = 0
    exif, position = b"", 2
    while marker != _JPEG_SCAN:
        file.seek(position)
        mark, marker, length = struct.unpack(">BBH", file.read(4))
        if mark != _JPEG_MARK or marker in (0, _JPEG_MARK):
            marker, position = 0, _after_padding(file, position)
            continue
        if marker in _JPEG_FRAMES:
            height, width, channels = struct.unpack(">xHHB", file.read(6))
        elif marker == _JPEG_EXIF and not exif and file.read(6) == b"Exif\0\0":
            exif = file.read(max(length - 8, 0))
        position += 2 + length
    return width, height, channels, exif, position


def _after_padding(file: BinaryIO, position: int) -> int:
    """Decoders pass over a few stray bytes between two segments."""
    file.seek(position)
    if found := _JPEG_SEGMENT.search(file.read(_MOST_PADDING)):
        return position + found.start()
    raise ValueError("no further segment")


def _png_header(file: BinaryIO) -> Header:
    """The chunks before the pixels."""
    width, height = struct.unpack(">16xII", file.read(24))
    exif, kind, position = b"", b"", len(_PNG_START)
    while kind != b"IDAT":
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8))
        if not kind.isalpha():
            raise ValueError("not a chunk")
        if kind == b"eXIf":
            exif = file.read(length)
        position += 12 + length
    _require_ending(file, _PNG_END, position)
    return Header(width, height, _decode_png, _orientation(exif))


def _require_ending(file: BinaryIO, ending: bytes, earliest: int) -> None:
    """Phones append a video to a whole picture, and other programs pad it."""
    file.seek(-len(ending), os.SEEK_END)
    if file.read() != ending:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content.rfind(ending, earliest) < 0:
                raise Refused(CUT_SHORT)


def _orientation(exif: bytes) -> int:
    """As viewers do, this takes an image with broken metadata for upright."""
    if not exif:
        return 1
    try:
        (tags := Image.Exif()).load(exif)
        orientation = tags.get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return int(orientation or 1) if orientation in range(1, 9) else 1


def _other_header(file: BinaryIO, start: bytes, size: int) -> Header | None:
    try:
        image = Image.open(file, formats=_PILLOW_FORMATS)
    except UnidentifiedImageError:
        if start.startswith((b"II*\0", b"MM\0*")):  # its directory is often at its end
            raise Refused(f"{CUT_SHORT}, or is a kind of TIFF that cannot be read") from None
        return None
    if image.format == "TIFF":
        return _tiff_header(image, size)
    if image.format == "BMP" and int.from_bytes(start[2:6], "little") > size:
        raise Refused(CUT_SHORT)
    return Header(*image.size, _decode_with_pillow, _orientation(image.info.get("exif", b"")))


def _tiff_header(image: Any, size: int) -> Header:
    """Of the first page. Pillow itself turns a TIFF upright."""
    tags = image.tag_v2
    starts = tags.get(_TIFF.StripOffsets) or tags.get(_TIFF.TileOffsets, ())
    lengths = tags.get(_TIFF.StripByteCounts) or tags.get(_TIFF.TileByteCounts, ())
    if any(start + length > size for start, length in zip(starts, lengths, strict=False)):
        raise Refused(CUT_SHORT)
    if image.mode in ("RGB", "RGBA") and max(tags[_TIFF.BitsPerSample]) > 8:
        # Pillow would keep the upper byte alone, which is nearly black at 12 bits.
        in_planes = tags.get(_TIFF.PlanarConfiguration) == 2
        return Header(
            tags[_TIFF.ImageWidth],
            tags[_TIFF.ImageLength],
            lambda file: np.moveaxis(imagecodecs.tiff_decode(file.read()), 0, 2 * in_planes),
            _orientation(image.getexif().tobytes()),
        )
    is_negative = _is_deep(image) and tags.get(_TIFF.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Header(
        image.width, image.height, _decode_negative if is_negative else _decode_with_pillow
    )


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _decode_grey_jpeg(file: BinaryIO) -> np.ndarray:
    return imagecodecs.jpeg8_decode(file.read())


def _decode_colour_jpeg(file: BinaryIO) -> np.ndarray:
    return imagecodecs.jpeg8_decode(file.read(), outcolorspace="RGB")


def _decode_png(file: BinaryIO) -> np.ndarray:
    return imagecodecs.png_decode(file.read())


def _decode_with_pillow(file: BinaryIO) -> np.ndarray:
    image = Image.open(file, formats=_PILLOW_FORMATS)
    image.info.pop("transparency", None)
    return np.array(image if _is_deep(image) else image.convert("RGB"))


def _decode_negative(file: BinaryIO) -> np.ndarray:
    return 255 - to_eight_bits(_decode_with_pillow(file))
