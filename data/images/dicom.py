"""DICOM, as a viewer first shows it. Section numbers are those of the standard's part 3.

A file's other tags name the patient, so only those that describe the pixels are parsed.
"""

import logging
import re
import warnings
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut, get_decoder, pixel_array

from data.images import dicom_codecs
from data.images.header import CUT_SHORT, Header, Refused
from data.images.tones import quantised, to_eight_bits

_PIXEL_DATA = 0x7FE00010
_PALETTE = (*range(0x00281101, 0x00281104), *range(0x00281201, 0x00281204))
_SEGMENTED_PALETTE = range(0x00281221, 0x00281224)
_KEYWORDS = """
    Rows Columns NumberOfFrames SamplesPerPixel PlanarConfiguration PhotometricInterpretation
    BitsAllocated BitsStored PixelRepresentation RescaleSlope RescaleIntercept ModalityLUTSequence
    WindowCenter WindowWidth VOILUTFunction VOILUTSequence PresentationLUTShape
    SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
"""
_TAGS = [*map(pydicom.tag.Tag, (*_KEYWORDS.split(), *_PALETTE, *_SEGMENTED_PALETTE, _PIXEL_DATA))]
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LARGEST_HEADER_VALUE = 256
_SYNTAX_OF_ENCODING: dict[Any, uid.UID] = {  # implicit VR, little endian
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}
_PYDICOM_CALLERS = re.compile(r"pydicom|data\.images\.dicom")

dicom_codecs.register()


def read_header(file: BinaryIO, size: int) -> Header:
    _silence_pydicom()
    tags = _parse(file, defer_size=_LARGEST_HEADER_VALUE)
    pixels: Any = tags.get_item(_PIXEL_DATA, keep_deferred=True)
    if pixels is None:
        raise Refused(f"this DICOM file holds no image, or {CUT_SHORT}")
    syntax = tags.file_meta.TransferSyntaxUID
    plugin = _plugin(syntax)
    has_length = pixels.length != _UNDEFINED_LENGTH and not syntax.is_deflated
    if has_length and pixels.value_tell + pixels.length > size:
        raise Refused(CUT_SHORT)
    if (frames := int(tags.get("NumberOfFrames") or 1)) > 1:
        raise Refused(f"this DICOM file holds {frames} frames; only single images are read")
    return Header(int(tags.Columns), int(tags.Rows), partial(_decode, plugin=plugin))


def view_position(path: str) -> str:
    """Such as `PA`. Empty if the file does not say, or is damaged, which reading it will name."""
    _silence_pydicom()
    try:
        tags = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["ViewPosition"])
        return str(tags.get("ViewPosition") or "")
    except Exception:
        return ""


def _parse(file: BinaryIO, defer_size: int | None = None) -> Dataset:
    """Old files lack the preamble, and with it the transfer syntax."""
    file.seek(0)
    tags = pydicom.dcmread(file, defer_size, force=True, specific_tags=_TAGS)
    if not tags.file_meta.get("TransferSyntaxUID"):
        tags.file_meta.TransferSyntaxUID = _SYNTAX_OF_ENCODING[tags.original_encoding]
    return tags


def _plugin(syntax: uid.UID) -> str:
    """Always the same one, so that no site's pixels depend on what else it has installed."""
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        name = f"'{syntax.name}'" if syntax.is_transfer_syntax else "a private one"
        raise Refused(
            f"its DICOM transfer syntax, {name}, cannot be read; export the image uncompressed"
        ) from None
    if decoder.is_native:
        return ""
    if syntax == uid.RLELossless:
        return "pydicom"
    if not dicom_codecs.is_available(syntax):
        raise Refused(
            f"its DICOM transfer syntax, '{syntax.name}', needs a decoder that is missing; "
            f"install the package {dicom_codecs.PACKAGE} from its wheel"
        )
    return dicom_codecs.PACKAGE


def _decode(file: BinaryIO, plugin: str) -> np.ndarray:
    tags = _parse(file)
    pixels = pixel_array(tags, index=0, decoding_plugin=plugin)
    if tags.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(pixels, tags)
    if pixels.ndim == 3:
        return pixels
    _adopt_functional_groups(tags)
    if pixels.itemsize > 2:
        return _shown(pixels, tags)
    # There are far fewer grey levels than pixels, so each level is worked out once.
    least = int(pixels.min())
    table = _shown(np.arange(least, int(pixels.max()) + 1), tags)
    return table.take(np.subtract(pixels, least, dtype=np.int32))


def _adopt_functional_groups(tags: Dataset) -> None:
    """An enhanced object keeps its scale and window in sequences (C.7.6.16.2.9 and 10)."""
    for owner in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for groups in tags.get(owner) or ():
            for group in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in groups.get(group) or ():
                    tags.update(item)


def _shown(stored: np.ndarray, tags: Dataset) -> np.ndarray:
    """Stored values → uint8: the modality's scale (C.11.1), the window (C.11.2), the polarity."""
    slope = _first(tags, "RescaleSlope") or 1
    if tags.get("ModalityLUTSequence"):
        values = stored = _looked_up(stored, tags.ModalityLUTSequence[0], tags)[0]
    else:
        values = stored * float(slope) + (_first(tags, "RescaleIntercept") or 0)
    centre, width = _first(tags, "WindowCenter"), _first(tags, "WindowWidth")
    negative = tags.PhotometricInterpretation == "MONOCHROME1"
    negative |= tags.get("PresentationLUTShape") == "INVERSE"
    if tags.get("VOILUTSequence") and tags.VOILUTSequence[0].get("LUTData"):
        shown = quantised(np.divide(*_looked_up(values, tags.VOILUTSequence[0], tags)))
    elif centre is not None and width is not None and width > 0:
        shown = quantised(_windowed(values, centre, width, tags.get("VOILUTFunction")))
    else:  # like a PNG of the same numbers; of the scale, only the direction matters
        shown = to_eight_bits(stored)
        negative ^= slope < 0
    return 255 - shown if negative else shown


def _windowed(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """C.11.2.1.2 and C.11.2.1.3, to a brightness of 0 to 1 that is not yet clipped."""
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
    if function == "LINEAR_EXACT" or width < 1:
        return 0.5 + (values - centre) / width
    if width == 1:
        return (values > centre - 0.5).astype(float)
    return 0.5 + (values - centre + 0.5) / (width - 1)


def _looked_up(values: np.ndarray, lut: Dataset, tags: Dataset) -> tuple[np.ndarray, int]:
    """The table's entries for these values, and the largest that its depth allows."""
    count, first, bits = lut.LUTDescriptor
    if isinstance(data := lut.LUTData, bytes):
        word = "<u2" if tags.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        data = np.frombuffer(data, word if len(data) >= 2 * (count or 2**16) else "u1")
    entries = np.array(data, np.int64, ndmin=1)
    positions = np.rint(values).astype(np.int64) - first
    return entries.take(positions, mode="clip"), max(2**bits - 1, int(entries.max()))


def _first(tags: Dataset, keyword: str) -> float | None:
    """A file may offer several windows. Some writers leave a number's tag empty."""
    value = tags.get(keyword)
    value = value[0] if isinstance(value, MultiValue) else value
    return None if value is None or value == "" else float(value)


def _silence_pydicom() -> None:
    """Its warnings and log lines quote the values that it finds odd.

    This holds for the whole process, since `catch_warnings` is not safe among threads. It is
    renewed for each file, in case a later filter has come before ours.
    """
    logging.getLogger("pydicom").setLevel(logging.CRITICAL)
    if not warnings.filters or warnings.filters[0][3] != _PYDICOM_CALLERS:
        warnings.filterwarnings("ignore", module=_PYDICOM_CALLERS.pattern)
