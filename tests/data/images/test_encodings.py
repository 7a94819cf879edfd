"""One picture in every encoding gives one tensor."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps
from pydicom import uid

from data.images import find_images, image_size, read_image
from tests.support.dicoms import lookup_table, sequence, write_dicom


def ramp(seed):
    """All 256 greys in a random frame, with a mark in one corner that shows any turn or mirror."""
    random = np.random.default_rng(seed)
    height, width = random.integers(20, 40), random.integers(41, 70)
    grey = np.linspace(0, 255, height * width).round().astype(np.uint8).reshape(height, width)
    grey[2:6, -9:-2] = random.integers(128, 256)
    return grey


def deep(pixels, bits):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def signed(grey):
    return deep(grey, 12).astype(np.int16) - 2048


def channels(grey, count):
    return np.stack([grey] * count, axis=2)


def saved(convert, format, **options):
    return lambda path, pixels: convert(pixels).save(path, format, **options)


def encoded(encode, convert, **options):
    return lambda path, pixels: path.write_bytes(encode(convert(pixels), **options))


def dicom(convert, *syntax, **tags):
    return lambda path, pixels: write_dicom(path, convert(pixels), *syntax, **tags)


def in_mode(mode):
    return lambda pixels: Image.fromarray(pixels).convert(mode)


def with_reversed_palette(grey):
    image = Image.fromarray(255 - grey)
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    return image


PNG, TIFF = imagecodecs.png_encode, imagecodecs.tiff_encode
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}
LOSSLESS = {
    "implicit": uid.ImplicitVRLittleEndian,
    "explicit": uid.ExplicitVRLittleEndian,
    "deflated": uid.DeflatedExplicitVRLittleEndian,
    "rle": uid.RLELossless,
    "jpeg-lossless": uid.JPEGLosslessSV1,
    "jpeg-ls": uid.JPEGLSLossless,
    "jpeg-2000": uid.JPEG2000Lossless,
}
PALETTE = {"PhotometricInterpretation": "PALETTE COLOR"} | {
    f"{colour}PaletteColorLookupTable{part}": value
    for colour in ("Red", "Green", "Blue")
    for part, value in {
        "Descriptor": [256, 0, 16],
        "Data": (np.arange(255, -1, -1) * 257).astype("<u2").tobytes(),
    }.items()
}
COLOUR = {
    "png": saved(in_mode("RGB"), "PNG"),
    "png-alpha": saved(in_mode("RGBA"), "PNG"),
    "png-16": encoded(PNG, lambda p: deep(p, 16)),
    "png-12": encoded(PNG, lambda p: deep(p, 12)),
    "tiff": saved(in_mode("RGB"), "TIFF", compression="tiff_lzw"),
    "tiff-cmyk": saved(in_mode("CMYK"), "TIFF"),
    "tiff-12": encoded(TIFF, lambda p: deep(p, 12)),
    "bmp": saved(in_mode("RGB"), "BMP"),
    "webp": saved(in_mode("RGB"), "WEBP", lossless=True),
} | {f"dicom-{name}": dicom(np.asarray, syntax) for name, syntax in LOSSLESS.items()}
GREY = COLOUR | {
    "png-grey": saved(in_mode("L"), "PNG"),
    "png-grey-alpha": saved(in_mode("LA"), "PNG"),
    "png-12-alpha": encoded(PNG, lambda g: np.dstack([deep(g, 12), deep(g * 0 + 255, 16)])),
    "png-8-in-16": encoded(PNG, lambda g: deep(g, 8)),
    "png-palette": saved(with_reversed_palette, "PNG", transparency=bytes(range(256))),
    "tiff-palette": saved(with_reversed_palette, "TIFF"),
    "tiff-16": encoded(TIFF, lambda g: deep(g, 16)),
    "tiff-big-endian": saved(lambda g: Image.fromarray(deep(g, 12).astype(">u2")), "TIFF"),
    "tiff-negative": encoded(TIFF, lambda g: deep(255 - g, 12), photometric="miniswhite"),
    "tiff-planes": encoded(
        TIFF, lambda g: np.stack([deep(g, 12)] * 3), photometric="rgb", planarconfig="separate"
    ),
    "tiff-signed": encoded(TIFF, signed),
    "tiff-float": encoded(TIFF, lambda g: g / np.float32(255)),
    "dicom-big-endian": dicom(lambda g: deep(g, 12), uid.ExplicitVRBigEndian, bits=12),
    "dicom-bare": dicom(lambda g: deep(g, 12), bare=True),
    "dicom-32": dicom(lambda g: deep(g, 12).astype(np.uint32), **WINDOW),
    "dicom-overlay-bits": dicom(lambda g: deep(g, 12) | 0x8000, bits=12),
    "dicom-palette": dicom(lambda g: 255 - g, **PALETTE),
    "dicom-window": dicom(lambda g: deep(g, 12), bits=12, **WINDOW),
    "dicom-enhanced": dicom(
        lambda g: deep(g, 10) + 700,
        SharedFunctionalGroupsSequence=sequence(
            PixelValueTransformationSequence=sequence(RescaleSlope=1, RescaleIntercept=-700)
        ),
        PerFrameFunctionalGroupsSequence=sequence(
            FrameVOILUTSequence=sequence(WindowCenter=512, WindowWidth=1024)
        ),
    ),
    "dicom-windows": dicom(
        lambda g: deep(g, 10) + 700, WindowCenter=[1212, 9], WindowWidth=[1024, 9]
    ),
    "dicom-empty-window": dicom(lambda g: deep(g, 12), WindowCenter=None, WindowWidth=None),
    "dicom-flat-window": dicom(lambda g: deep(g, 12), WindowCenter=0, WindowWidth=0),
    "dicom-negative": dicom(lambda g: deep(255 - g, 12), PhotometricInterpretation="MONOCHROME1"),
    "dicom-negative-window": dicom(
        lambda g: deep(255 - g, 12),
        PhotometricInterpretation="MONOCHROME1",
        PresentationLUTShape="INVERSE",
        **WINDOW,
    ),
    "dicom-rescale": dicom(
        signed, RescaleSlope=2, RescaleIntercept=-99, WindowCenter=-99.5, WindowWidth=8191
    ),
    "dicom-falling-scale": dicom(lambda g: deep(255 - g, 12), RescaleSlope=-1, RescaleIntercept=0),
    "dicom-voi-table": dicom(
        lambda g: deep(255 - g, 8) + 300,
        VOILUTSequence=lookup_table(deep(np.arange(255, -1, -1), 12), 300, 12),
        **WINDOW,
    ),
    "dicom-modality-table": dicom(
        np.asarray, ModalityLUTSequence=lookup_table(deep(np.arange(256), 12), 0, 16), **WINDOW
    ),
}
for name, syntax in LOSSLESS.items():
    GREY[f"dicom-{name}-12"] = dicom(lambda g: deep(g, 12), syntax, bits=12)
    GREY[f"dicom-{name}-16"] = dicom(lambda g: deep(g, 16), syntax)
    GREY[f"dicom-{name}-signed"] = dicom(signed, syntax, bits=12, WindowCenter=0, WindowWidth=4096)
LOSSY = {
    "jpeg-grey": saved(in_mode("L"), "JPEG", quality=100),
    "jpeg-progressive": saved(in_mode("RGB"), "JPEG", quality=100, progressive=True),
    "jpeg-cmyk": saved(in_mode("CMYK"), "JPEG", quality=100),
    "jpeg-12": encoded(imagecodecs.jpeg8_encode, lambda g: deep(g, 12), level=100),
    "dicom-jpeg": dicom(np.asarray, uid.JPEGBaseline8Bit),
    "dicom-jpeg-12": dicom(lambda g: deep(g, 12), uid.JPEGExtended12Bit, bits=12),
    "dicom-jpeg-colour": dicom(
        lambda g: channels(g, 3), uid.JPEGBaseline8Bit, PhotometricInterpretation="YBR_FULL_422"
    ),
}


def difference(path, expected):
    assert image_size(path) == expected.shape[1::-1]
    pixels = read_image(path).permute(1, 2, 0).numpy()
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.uint8)
    return np.abs(pixels.astype(int) - expected).max()


@pytest.mark.parametrize("encoding", GREY | LOSSY)
def test_one_ramp_gives_one_tensor(tmp_path, encoding):
    for seed in range(5):
        (GREY | LOSSY)[encoding](path := tmp_path / f"{seed}.dcm", ramp(seed))
        assert difference(path, channels(ramp(seed), 3)) <= (encoding in LOSSY)


@pytest.mark.parametrize("encoding", COLOUR)
def test_colours_keep_their_channels(tmp_path, encoding):
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(0, 256, (21, 34, 3), np.uint8)
        COLOUR[encoding](path := tmp_path / str(seed), pixels)
        assert difference(path, pixels) == 0


def test_a_png_of_one_bit_is_black_and_white(tmp_path):
    Image.fromarray(white := ramp(0) > 127).save(tmp_path / "a.png")
    assert difference(tmp_path / "a.png", channels(white * 255, 3)) == 0


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_read_as_a_viewer_shows_it(tmp_path, suffix, orientation):
    image = Image.fromarray(ramp(orientation)).convert("RGB")
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / f"a.{suffix}", exif=image.getexif(), quality=100, lossless=True)
    assert difference(path, np.asarray(ImageOps.exif_transpose(image))) <= 1


@pytest.mark.parametrize(
    ("function", "width", "expected"),
    [
        ("LINEAR", 4, [0, 0, 85, 170, 255, 255]),
        ("LINEAR", 1, [0, 0, 0, 255, 255, 255]),
        ("LINEAR_EXACT", 4, [0, 0, 64, 128, 191, 255]),
        ("SIGMOID", 4, [12, 30, 69, 128, 186, 225]),
    ],
)
def test_a_window_follows_the_standards_formula(tmp_path, function, width, expected):
    window = {"WindowCenter": 100, "WindowWidth": width, "VOILUTFunction": function}
    path = write_dicom(tmp_path / "a", np.arange(97, 103, dtype=np.uint16)[None], **window)
    assert read_image(path)[0, 0].tolist() == expected


def test_every_real_sample_is_read(real_data):
    paths = find_images(real_data / "data/formats")
    assert len(paths) == 37
    for path in paths:
        image = read_image(path)
        assert image_size(path) == (image.shape[2], image.shape[1])
        if path.suffix != ".dcm":
            assert difference(path, np.asarray(Image.open(path).convert("RGB"))) == 0


def test_a_real_negative_shows_dark_lungs_beside_a_bright_spine(real_data):
    chest = read_image(real_data / "data/formats/dicom/RG1_J2KI.dcm")[0].float()
    assert chest.shape == (1955, 1841)
    assert chest[350:500, 500:700].mean() < chest[1200:1600, 850:1000].mean() - 50
