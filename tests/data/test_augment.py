import torch
from torchvision.transforms.v2 import functional

from data import augment


def test_the_blur_equals_torchvisions():
    image = torch.rand(3, 30, 40) * 255
    inner = (slice(None), slice(3, -3), slice(3, -3))
    plain = functional.gaussian_blur(image, [7, 7], [1.2, 1.2])
    assert torch.allclose(augment._blur(image, 1.2)[inner], plain[inner], atol=1e-3)


def test_strong_colours_vary_stay_in_range_and_leave_their_input():
    torch.manual_seed(0)
    image = torch.rand(3, 16, 16) * 255
    before = image.clone()
    views = torch.stack([augment.strong_colours(image, 1, 0.5, 0.2) for _ in range(50)])
    assert torch.equal(image, before)
    assert 0 <= views.min() < views.max() <= 255.001
    assert 0 < sum(torch.allclose(view[0], view[1], atol=0.01) for view in views) < 25  # grey


def test_no_strength_leaves_the_colours():
    image = torch.rand(3, 16, 16) * 255
    for _ in range(10):
        assert torch.allclose(augment.strong_colours(image, 0, 0, 0), image, atol=1e-3)


def test_whole_blocks_are_hidden():
    torch.manual_seed(0)
    image = augment.hide_blocks(torch.ones(3, 158, 160), 0.3, 4, torch.zeros(3, 1, 1))
    blocks = image[:, :156].reshape(3, 39, 4, 40, 4)
    assert torch.equal(blocks.amin((0, 2, 4)), blocks.amax((0, 2, 4)))
    assert 0.65 < image.mean() < 0.75


def test_an_image_takes_on_the_colours_of_one_of_another_size():
    torch.manual_seed(0)
    image = 100 + 20 * torch.randn(3, 200, 200)
    other = (torch.tensor([60, 90, 120]).view(3, 1, 1) + 10 * torch.randn(3, 160, 240)).byte()
    assert torch.allclose(augment.towards_colours_of(image, other, 0), image.clamp(0, 255))
    deviation, mean = torch.std_mean(augment.towards_colours_of(image, other, 1), (1, 2))
    assert torch.allclose(mean, torch.tensor([60.0, 90, 120]), atol=1.5)
    assert torch.allclose(deviation, torch.tensor(10.0), atol=1)
    assert augment.towards_colours_of(torch.zeros(3, 1, 1), other, 1).isfinite().all()
