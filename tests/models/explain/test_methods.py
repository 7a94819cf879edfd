"""The methods on a model whose right answers are known: it measures the brightness of a patch."""

import pytest
import torch

from models.backbones import Backbone
from models.explain.changes import blur, unit
from models.explain.counterfactuals import LIMIT, Adversary
from models.explain.grad_cam import grad_cam
from models.optional import Claim, Evidence

SIDE = 32
PATCH = (..., slice(8, 16), slice(16, 24))


class Bright(Claim):
    box = None

    def __init__(self, threshold, stubborn=False):
        self.threshold, self.stubborn = threshold, stubborn

    def score(self, pixels):
        return pixels[PATCH].mean() - self.threshold

    lead = score

    def holds(self, prediction):
        return self.stubborn or prediction["brightness"] > self.threshold


class Eye(Evidence):
    def pixels(self, image):
        return torch.nn.functional.adaptive_avg_pool2d(image.float(), SIDE)

    def read(self, pixels):
        return pixels


def adversary(side=SIDE, grey=200):
    def predict(image):
        return {"brightness": Eye().pixels(image)[PATCH].mean().item()}

    return Adversary(Eye(), predict, torch.full((3, side, side), grey, dtype=torch.uint8))


@pytest.mark.parametrize("side", [SIDE, 3 * SIDE])
def test_the_flip_is_near_the_least_possible_and_of_the_originals_size(side):
    found = adversary(side).smallest_flip(Bright(180))
    least = 20 / 255 * 8 / SIDE  # the patch alone, darkened evenly
    assert least <= found.size < 1.15 * least
    assert (found.image.shape, found.image.dtype) == ((3, side, side), torch.uint8)
    assert found.prediction["brightness"] <= 180
    assert (found.image[:, -1] == 200).all()


def test_a_flip_beyond_the_limit_is_not_found():
    assert 150 / 255 * 8 / SIDE > LIMIT
    assert adversary().smallest_flip(Bright(50)) is None


def test_a_flip_that_the_whole_model_does_not_confirm_is_not_returned():
    assert adversary().smallest_flip(Bright(180, stubborn=True)) is None


def test_a_fixed_budget_is_spent_in_both_directions():
    more, less = (
        adversary(grey=128).within_budget(Bright(0), 0.04, favour=favour)
        for favour in (True, False)
    )
    assert [more.size, less.size] == pytest.approx([0.04, 0.04], rel=0.02)
    best = 0.04 * 255 * SIDE / 8
    assert more.prediction["brightness"] - 128 == pytest.approx(best, rel=0.03)
    assert 128 - less.prediction["brightness"] == pytest.approx(best, rel=0.03)


def test_a_grey_image_stays_grey_even_if_the_model_would_like_a_tint():
    class Red(Bright):
        def score(self, pixels):
            return pixels[0].mean()

    image = adversary(grey=128).within_budget(Red(0), 0.04, favour=True).image
    assert (image == image[:1]).all()
    assert (image > 128).all()


def test_tiny_and_zero_directions_are_scaled_without_nan():
    assert unit(torch.full((3, 2, 2), 1e-28)).flatten().tolist() == pytest.approx([1] * 12)
    assert not unit(torch.zeros(3, 2, 2)).any()


def test_blurring_keeps_a_flat_image_flat_to_its_borders():
    assert blur(torch.full((3, 5, 9), 7.0), 20).flatten().tolist() == pytest.approx([7] * 135)


class Through(Evidence):
    blends = (0.5, 1.0)

    def __init__(self, name, stride):
        torch.manual_seed(0)
        self.backbone = Backbone(name, [stride], frozen_stride=stride).eval()

    def read(self, pixels):
        return self.backbone(pixels[None])[0]


class Differs(Claim):
    """That one half of the last map differs from an empty image's."""

    box = None

    def __init__(self, empty, half):
        self.empty, self.half = empty, half

    def score(self, maps):
        return (maps - self.empty).square().chunk(2, -1)[self.half].sum()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "vgg11"])
def test_each_map_finds_its_own_object_in_any_kind_of_backbone(name):
    evidence, pixels = Through(name, 8), torch.full((3, 64, 128), 90.0)
    empty = evidence.read(pixels)
    pixels[:, 12:24, 20:32] = pixels[:, 40:52, 96:108] = 255
    left, right = grad_cam(evidence, pixels, [Differs(empty, 0), Differs(empty, 1)])
    for heat, centre in ((left, (18, 26)), (right, (46, 102))):
        assert (heat.shape, heat.min(), heat.max()) == ((64, 128), 0, 1)
        assert divmod(heat.argmax().item(), 128) == pytest.approx(centre, abs=8)
    assert left[:, 80:].max() < 0.05


def test_a_claim_without_evidence_gets_an_empty_map():
    evidence, pixels = Through("test_resnet", 8), torch.rand(3, 32, 32) * 255
    blind = Differs(0, 0)
    blind.score = lambda maps: 0 * maps.sum()
    assert not next(grad_cam(evidence, pixels, [blind])).any()
