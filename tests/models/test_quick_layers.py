import copy

import pytest
import timm
import torch
from torch import nn

from fedsilo_core.hardware import autocast
from models.quick_layers import speed_up


@pytest.mark.parametrize(("kernel", "stride"), [(5, 1), (3, 2), (5, 2)])
def test_the_fast_layer_equals_the_plain_one(kernel, stride, device):
    torch.manual_seed(0)
    plain = nn.Conv2d(8, 8, kernel, stride, kernel // 2, groups=8).to(device)
    speed_up(fast := copy.deepcopy(plain))
    assert type(fast) is not nn.Conv2d
    assert fast.state_dict().keys() == plain.state_dict().keys()
    features = torch.randn(2, 8, 9, 12, device=device).bfloat16().requires_grad_()
    with autocast(device, "bfloat16"):
        ours = fast(features)
    assert ours.dtype == torch.bfloat16
    results = [
        (output, *torch.autograd.grad(output.square().sum(), [features, layer.weight]))
        for layer, output in ((fast, ours), (plain, plain(features.float())))
    ]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", ["convnext_atto", "convnext_tiny"])
def test_a_convnext_gives_the_same_maps_and_gradients(name, device):
    torch.manual_seed(0)
    plain = timm.create_model(name, features_only=True, ls_init_value=1.0).to(device)
    speed_up(fast := copy.deepcopy(plain))
    assert type(fast.stages_0.blocks[0].mlp.act) is not type(plain.stages_0.blocks[0].mlp.act)
    images = torch.randn(2, 3, 32, 64, device=device).to(memory_format=torch.channels_last)
    found, expected = (network(images.requires_grad_())[0] for network in (fast, plain))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    slopes = (torch.autograd.grad(maps.square().sum(), images) for maps in (found, expected))
    torch.testing.assert_close(*slopes, atol=1e-2, rtol=1e-3)
