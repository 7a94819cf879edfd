import copy

import pytest
import torch
from torch import nn

from fedsilo_core.hardware import autocast
from models.depthwise import speed_up_depthwise


@pytest.mark.parametrize(("kernel", "stride"), [(5, 1), (3, 2), (5, 2)])
def test_the_fast_layer_equals_the_plain_one(kernel, stride, device):
    torch.manual_seed(0)
    plain = nn.Conv2d(8, 8, kernel, stride, kernel // 2, groups=8).to(device)
    speed_up_depthwise(fast := copy.deepcopy(plain))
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
