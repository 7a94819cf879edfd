"""Scoring with remembered stems equals scoring without."""

import pytest
import torch

from fedsilo_core.hardware import autocast
from models.backbones import Backbone
from models.stems import Stems


def passes(backbone, stems, images, *, again=True, precision="float32"):
    """The maps, and how often the first layer ran."""
    calls = []
    hook = next(backbone.body.children()).register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad(), autocast(images.device, precision), stems.serving(backbone, again=again):
        maps = backbone(images)
    hook.remove()
    return maps, len(calls)


@pytest.mark.parametrize(
    ("name", "strides", "frozen"), [("resnet18", (8, 16), 8), ("densenet121", (32,), 16)]
)
def test_the_stem_runs_once_and_changes_no_bit(name, strides, frozen):
    backbone, stems = Backbone(name, strides, frozen_stride=frozen).eval(), Stems()
    images = torch.rand(2, 3, 64, 96) * 255
    for precision in ("float32", "bfloat16"):
        for expected_calls in (1, 0, 0):
            with torch.no_grad(), autocast(images.device, precision):
                for parameter in backbone.parameters():  # as a round of training would
                    parameter += 0.01 * parameter.requires_grad * torch.randn_like(parameter)
                plain = backbone(images)
            maps, calls = passes(backbone, stems, images, precision=precision)
            assert calls == expected_calls
            assert [a.equal(b) for a, b in zip(maps, plain, strict=True)] == [True] * len(strides)


def test_other_images_or_weights_are_not_mistaken_and_the_budget_holds():
    backbone, images = (
        Backbone("resnet18", (8, 16), frozen_stride=8).eval(),
        torch.rand(1, 3, 32, 64),
    )
    stems = Stems()
    assert [passes(backbone, stems, images, again=n > 0)[1] for n in range(3)] == [1, 1, 0]
    assert passes(backbone, stems, images.flip(3))[1] == 1
    backbone.body.bn1.running_mean += 1
    assert passes(backbone, stems, images)[1] == 1
    full = Stems(budget=100)
    assert [passes(backbone, full, images)[1] for _ in range(2)] == [1, 1]
