import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from data import augment
from data.dataset import Sample
from data.images import ImageStore, UnreadableImage, image_size, read_image


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.uint8), (12, np.uint16), (16, np.uint16)])
def test_a_ramp_keeps_its_contrast_at_any_depth(tmp_path, bits, dtype):
    ramp = np.linspace(0, 2**bits - 1, 256).round().astype(dtype)
    Image.fromarray(np.tile(ramp, (4, 1))).save(tmp_path / "ramp.png")
    assert read_image(tmp_path / "ramp.png")[:, 0].tolist() == [list(range(256))] * 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_turned_photo_is_read_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (100, 40))
    image.paste("white", (0, 0, 20, 20))
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert image_size(path) == (40, 100)
    assert read_image(path).shape == (3, 100, 40)
    assert read_image(path)[0, 10, 30] > 240


def test_the_store_stays_within_its_budget(tmp_path):
    samples = [Sample(tmp_path / f"{n}.png", "") for n in range(3)]
    for n, sample in enumerate(samples):
        Image.new("L", (10, 10), n).save(sample.path)
    decoded = []
    store = ImageStore(lambda image: decoded.append(int(image.max())) or image, budget=600)
    for n in (0, 1, 0, 2, 0, 1):
        assert store.load([samples[n]])[0].max() == n
    assert decoded == [0, 1, 2, 1]


def test_the_blur_equals_torchvisions():
    image = torch.rand(3, 30, 40) * 255
    inner = (slice(None), slice(3, -3), slice(3, -3))
    plain = functional.gaussian_blur(image, [7, 7], [1.2, 1.2])
    assert torch.allclose(augment._blur(image, 1.2)[inner], plain[inner], atol=1e-3)


def test_strong_colours_vary_stay_in_range_and_leave_their_input():
    torch.manual_seed(0)
    image = torch.rand(3, 16, 16) * 255
    before = image.clone()
    views = torch.stack([augment.strong_colours(image) for _ in range(50)])
    assert torch.equal(image, before)
    assert 0 <= views.min() < views.max() <= 255.001
    assert 0 < sum(torch.allclose(view[0], view[1], atol=0.01) for view in views) < 25  # grey


def test_a_png_that_is_damaged_in_the_middle_is_refused_at_once(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:500] + bytes(50) + path.read_bytes()[550:])
    with pytest.raises(UnreadableImage, match="not a readable image"):
        image_size(path)
