"""Damaged, huge and odd files."""

import logging
import os
import struct
import warnings

import imagecodecs
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from data.images import UnreadableImage, image_size, read_image
from data.images.header import MAX_FILE_BYTES
from tests.support.dicoms import write_dicom

pytestmark = pytest.mark.filterwarnings(r"ignore:::PIL.TiffImagePlugin", "ignore:Image size")

NOISE = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
SYNTAXES = {
    "plain": uid.ExplicitVRLittleEndian,
    "rle": uid.RLELossless,
    "jpeg": uid.JPEGLosslessSV1,
    "jpeg-ls": uid.JPEGLSLossless,
    "jpeg-2000": uid.JPEG2000Lossless,
}
KINDS = ["a.jpg", "a.png", "a.tif", "a.bmp", "a.webp", *SYNTAXES]


def write(folder, kind):
    if kind in SYNTAXES:
        return write_dicom(folder / kind, NOISE, SYNTAXES[kind])
    Image.fromarray(NOISE).save(folder / kind)
    return folder / kind


def refusal(path, read=image_size):
    with pytest.raises(UnreadableImage) as caught:
        read(path)
    assert caught.value.path == path
    return str(caught.value).removeprefix(f"{path}: ")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_cut_anywhere_is_refused_by_its_header(tmp_path, kind):
    whole = (path := write(tmp_path, kind)).read_bytes()
    for length in np.linspace(0, len(whole) - 10, 30).astype(int):
        path.write_bytes(whole[:length])
        assert refusal(path) == refusal(path, read_image)


@pytest.mark.parametrize("kind", KINDS)
def test_random_damage_gives_an_image_or_a_refusal(tmp_path, kind):
    whole = np.frombuffer((path := write(tmp_path, kind)).read_bytes(), np.uint8)
    random = np.random.default_rng(1)
    for _ in range(40):
        damaged = whole.copy()
        damaged[random.integers(0, 700, 3)] = random.integers(0, 4, 3)
        path.write_bytes(damaged)
        try:
            image = read_image(path)
        except UnreadableImage:
            continue
        assert image.shape == (3, *image_size(path)[::-1])


def test_damage_in_the_middle_shows_on_decoding(tmp_path):
    whole = (path := write(tmp_path, "a.png")).read_bytes()
    path.write_bytes(whole[:500] + bytes(50) + whole[550:])
    assert image_size(path) == (64, 48)
    assert "damaged" in refusal(path, read_image)


@pytest.mark.parametrize("kind", ["a.jpg", "a.png"])
def test_bytes_after_the_image_do_no_harm(tmp_path, kind):
    clean = read_image(path := write(tmp_path, kind))
    path.write_bytes(path.read_bytes() + b"a phone's video" * 1000)
    assert read_image(path).equal(clean)


@pytest.mark.parametrize("extra", [b"\xff\xff", b"\0\0\0", b"\xff\xe1\0\x0cExif\0\0junk"])
def test_padding_and_broken_metadata_in_a_jpeg_do_no_harm(tmp_path, extra):
    clean = read_image(path := write(tmp_path, "a.jpg"))
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", extra + b"\xff\xdb", 1))
    assert read_image(path).equal(clean)


def test_the_end_of_a_thumbnail_does_not_pass_for_the_images(tmp_path):
    thumbnail = write(tmp_path, "a.jpg").read_bytes()
    Image.fromarray(NOISE).save(path := tmp_path / "b.jpg", comment=thumbnail)
    path.write_bytes(path.read_bytes()[:-100])
    assert refusal(path) == "the file is cut short"


def test_each_refusal_names_its_cause(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    os.mkfifo(tmp_path / "pipe.png")
    write_dicom(tmp_path / "film.dcm", NOISE, Rows=24, NumberOfFrames=2)
    write_dicom(tmp_path / "video.dcm", NOISE, uid.MPEG2MPML)
    causes = {
        "absent.png": "the image is missing",
        "empty.png": "the file is empty",
        "page.jpg": "expected JPEG, PNG",
        "pipe.png": "not a file",
        "film.dcm": "holds 2 frames",
        "video.dcm": "'MPEG2 Main Profile / Main Level', cannot be read",
    }
    for name, cause in causes.items():
        assert cause in refusal(tmp_path / name)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    paths = [write_dicom(tmp_path / "a.dcm", NOISE, Rows=side, Columns=side)]
    for kind, layout in {"a.png": ">II", "a.jpg": ">HH", "a.bmp": "<II"}.items():
        paths.append(path := write(tmp_path, kind))
        size = struct.pack(layout, *((48, 64) if kind == "a.jpg" else (64, 48)))
        path.write_bytes(path.read_bytes().replace(size, struct.pack(layout, side, side), 1))
    for path in paths:
        assert "the limit of 150,000,000 pixels" in refusal(path, read_image)


@pytest.mark.parametrize("kind", ["jpeg", "jpeg-ls", "jpeg-2000"])
def test_compressed_pixels_of_another_size_than_the_tags_state_are_refused(tmp_path, kind):
    path = write_dicom(tmp_path / kind, NOISE, SYNTAXES[kind], Rows=64, Columns=48)
    assert "damaged" in refusal(path, read_image)


def test_a_huge_file_is_refused_unread(tmp_path):
    os.truncate(path := write(tmp_path, "a.png"), MAX_FILE_BYTES + 1)
    assert "the limit of 1 GiB" in refusal(path)


def test_a_missing_decoder_is_named_with_its_package(tmp_path, monkeypatch):
    path = write(tmp_path, "jpeg")
    monkeypatch.setattr(imagecodecs, "JPEG8", type("Absent", (), {"available": False}))
    assert "'JPEG Lossless, Non-Hierarchical" in refusal(path)
    assert "install the package imagecodecs" in refusal(path)


@pytest.mark.parametrize(
    "value", [b"ISO_IR 100", b"1234567890", b"MONOCHROME2", b"1.2.840.10008.1.2.1"]
)
def test_nothing_of_a_dicoms_tags_is_told(tmp_path, value, caplog, capfd):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "WindowCenter": "1234567890", "WindowWidth": 9}
    path = write_dicom(tmp_path / "a.dcm", NOISE, PatientName="Roe^Jane", **tags)
    path.write_bytes(path.read_bytes().replace(value, b"Roe^Jane".ljust(len(value))))
    told = ""
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.DEBUG):
        warnings.simplefilter("always")
        try:
            read_image(path)
        except UnreadableImage as error:
            told = str(error)
    assert not warned
    assert "Jane" not in told + caplog.text + "".join(capfd.readouterr())
