"""Writes synthetic DICOM files."""

import imagecodecs
import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate


def _unsigned(pixels, bits):
    return pixels.view(f"u{pixels.itemsize}") & (2**bits - 1)


def _lossless_jpeg(pixels, bits):
    space = {"colorspace": "RGB", "outcolorspace": "RGB"} if pixels.ndim == 3 else {}
    pixels = _unsigned(pixels, bits)
    return imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=1, bitspersample=bits, **space)


def _lossy_jpeg(pixels, bits):
    return imagecodecs.jpeg8_encode(pixels, 100, bitspersample=bits)


ENCODERS = {
    uid.JPEGBaseline8Bit: _lossy_jpeg,
    uid.JPEGExtended12Bit: _lossy_jpeg,
    uid.JPEGLosslessSV1: _lossless_jpeg,
    uid.JPEGLSLossless: lambda pixels, _: imagecodecs.jpegls_encode(
        pixels.view(f"u{pixels.itemsize}")
    ),
    uid.JPEG2000Lossless: lambda pixels, bits: imagecodecs.jpeg2k_encode(
        pixels, codecformat="J2K", bitspersample=bits, reversible=True, mct=False
    ),
    uid.MPEG2MPML: lambda pixels, _: bytes(16),
}


def write_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, *, bits=None, bare=False, **tags):
    """`bare` leaves out the preamble and the transfer syntax, as old files do."""
    pixels, bits = np.ascontiguousarray(pixels), bits or 8 * pixels.itemsize
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    file.Rows, file.Columns = pixels.shape[:2]
    file.SamplesPerPixel, file.PhotometricInterpretation = 1, "MONOCHROME2"
    if pixels.ndim == 3:
        file.SamplesPerPixel, file.PhotometricInterpretation, file.PlanarConfiguration = 3, "RGB", 0
    file.BitsAllocated, file.BitsStored, file.HighBit = 8 * pixels.itemsize, bits, bits - 1
    file.PixelRepresentation = int(pixels.dtype.kind == "i")
    file.update(tags)
    order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    file.PixelData = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    if syntax in ENCODERS:
        file.PixelData = encapsulate([bytes(ENCODERS[syntax](pixels, bits))])
    elif syntax == uid.RLELossless:
        file.compress(syntax, pixels, encoding_plugin="pydicom")
    if bare:
        del file.file_meta
        file.save_as(path, implicit_vr=True, little_endian=True)
    else:
        file.file_meta.TransferSyntaxUID = syntax
        file.save_as(path, enforce_file_format=True)
    return path


def sequence(**tags):
    (item := Dataset()).update(tags)
    return [item]


def lookup_table(entries, first, bits):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [table]
