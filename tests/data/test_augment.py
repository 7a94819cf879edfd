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
    views = torch.stack([augment.strong_colours(image) for _ in range(50)])
    assert torch.equal(image, before)
    assert 0 <= views.min() < views.max() <= 255.001
    assert 0 < sum(torch.allclose(view[0], view[1], atol=0.01) for view in views) < 25  # grey
