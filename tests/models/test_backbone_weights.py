import re
from fractions import Fraction

import pytest
import timm
import torch

from fedsilo_core.errors import UserError
from models.backbones import Backbone


def load(checkpoint, folder, name="test_resnet"):
    torch.save(checkpoint, folder / "w.pth")
    return Backbone(name, [32], weights=folder / "w.pth").body


def weights_of(name):
    return timm.create_model(name, num_classes=14).state_dict()


@pytest.mark.parametrize(
    ("name", "wrapper", "prefix"),
    [
        ("test_resnet", "model_state", "model."),
        ("test_efficientnet", "state_dict", ""),
        ("test_convnext", "model", "backbone.0."),
        ("densenet121", "state_dict", "module.densenet121."),
    ],
)
def test_a_wrapped_checkpoint_loads_whole(tmp_path, name, wrapper, prefix):
    weights = {key: torch.full_like(tensor, 0.01) for key, tensor in weights_of(name).items()}
    old = {
        prefix + re.sub(r"(layer\d+\.(?:norm|conv))(\d)", r"\1.\2", k): v
        for k, v in weights.items()
    }
    body = load({"epoch": 3, wrapper: old}, tmp_path, name)
    assert all((parameter == 0.01).all() for parameter in body.parameters())


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    own = weights_of("test_resnet")
    for checkpoint, message in [
        (weights_of("test_convnext"), r"such as 'conv1\..*found such as 'stem\."),
        ({k: v for k, v in own.items() if k != "bn1.bias"}, "lacks 1 of .*'bn1.bias'"),
        (own | {"bn1.bias": torch.zeros(1)}, r"'bn1.bias' of shape \[1\]"),
        (own | {"object": Fraction(1, 2)}, "never run"),
        ([1], "no named tensors"),
    ]:
        with pytest.raises(UserError, match=message):
            load(checkpoint, tmp_path)
