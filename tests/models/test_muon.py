import copy

import pytest
import torch
from torch import nn

from models.muon import orthogonalised
from models.training import TrainingSettings


@pytest.mark.parametrize("shape", [(64, 200), (200, 64)])
def test_the_iteration_keeps_the_singular_vectors_and_evens_the_values(shape):
    torch.manual_seed(0)
    matrix = torch.randn(shape) * torch.logspace(0, -0.7, shape[0])[:, None]
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    middle = u.T @ orthogonalised(matrix) @ v.T
    assert torch.allclose(middle, middle.diag().diag(), atol=1e-3)
    assert 0.6 < middle.diag().min() < middle.diag().max() < 1.25


def test_hidden_layers_step_by_muon_and_the_rest_by_adamw(device):
    torch.manual_seed(0)
    start = nn.Sequential(nn.Conv2d(8, 64, 3), nn.Conv2d(64, 2, 1))
    start.to(device, memory_format=torch.channels_last)
    images, models = torch.randn(4, 8, 12, 12, device=device), {}
    for name in ("muon", "adamw"):
        training = TrainingSettings(optimizer=name, weight_decay=0, precision="float32")
        model = models[name] = copy.deepcopy(start)
        model(images).square().mean().backward()
        gradient = model[0].weight.grad.flatten(1).clone()
        training.take_step(training.make_optimizer([{"params": model.parameters()}]), 1.0)
    (hidden, *ours), (_, *adams) = (list(models[name].parameters()) for name in models)
    assert all(map(torch.allclose, ours, adams))
    expected = -1e-3 * 0.4 * 72**0.5 * orthogonalised(gradient)
    assert torch.allclose((hidden - start[0].weight).flatten(1), expected, atol=1e-5)


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalised(torch.zeros(64, 64)).any()


def test_the_late_decay_holds_the_rate_and_then_falls_to_its_floor():
    training = TrainingSettings(decay="late", warm_up=0, schedule_steps=101)
    factors = [training.rate_factor(step) for step in (1, 71, 86, 101, 500)]
    assert factors == pytest.approx([1, 1, 0.525, 0.05, 0.05])
