"""pydicom's decoder plug-in for JPEG, JPEG-LS and JPEG 2000, on the codecs of imagecodecs.

Of the ready-made plug-ins for lossless and 12-bit JPEG, pylibjpeg-libjpeg is under the GPL, and
GDCM aborts the whole process on a damaged file.
"""

import io
import struct

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

from data.images.pictures import jpeg_segments

PACKAGE = "imagecodecs"
_CODECS = {
    uid.JPEGBaseline8Bit: "JPEG8",
    uid.JPEGExtended12Bit: "JPEG8",
    uid.JPEGLossless: "JPEG8",
    uid.JPEGLosslessSV1: "JPEG8",
    uid.JPEGLSLossless: "JPEGLS",
    uid.JPEGLSNearLossless: "JPEGLS",
    uid.JPEG2000Lossless: "JPEG2K",
    uid.JPEG2000: "JPEG2K",
    uid.HTJ2KLossless: "JPEG2K",
    uid.HTJ2KLosslessRPCL: "JPEG2K",
    uid.HTJ2K: "JPEG2K",
}
DECODER_DEPENDENCIES = dict.fromkeys(_CODECS, (PACKAGE,))
_JPEG_2000_START = b"\xff\x4f\xff\x51"


def register() -> None:
    for syntax in _CODECS:
        get_decoder(syntax).add_plugin(PACKAGE, (__name__, decode_frame.__name__))


def is_available(syntax: uid.UID) -> bool:
    """A build from source may lack any codec."""
    return syntax in _CODECS and getattr(imagecodecs, _CODECS[syntax]).available


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """The samples as they are stored: pydicom corrects their sign and converts their colours."""
    codec = _CODECS[runner.transfer_syntax]
    if _size(frame, codec) != (runner.columns, runner.rows):  # only the latter met the limit
        raise ValueError("the compressed image is not of the size that the tags state")
    if codec == "JPEG8":
        space = "RGB" if runner.samples_per_pixel == 3 else None  # the same in and out: unchanged
        pixels = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space)
    elif codec == "JPEGLS":
        pixels = imagecodecs.jpegls_decode(frame)
    else:
        pixels = imagecodecs.jpeg2k_decode(frame)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    return np.ascontiguousarray(pixels).tobytes()


def _size(frame: bytes, codec: str) -> tuple[int, int]:
    if codec != "JPEG2K":
        return jpeg_segments(io.BytesIO(frame))[:2]
    right, bottom, left, top = struct.unpack_from(">8x4I", frame, frame.index(_JPEG_2000_START))
    return right - left, bottom - top
