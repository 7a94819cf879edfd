"""What FedMA and distillation ask of the detector."""

import copy

import pytest
import torch

from models.detector.settings import PRESETS
from models.detector.task import Detection
from models.roles import copy_tensors, load_tensors, moving_keys
from models.task import TaskSpec
from strategies.base import State, Workspace
from strategies.fedma import FedMa, matched, permuted
from tests.support.toy_strategies import updates


@pytest.fixture
def task():
    torch.manual_seed(0)
    tiny = {table: PRESETS["tiny"][table] for table in ("model", "training")}
    return Detection(TaskSpec(task="detection", classes=("a", "b"), **tiny))


@pytest.fixture
def images():
    return [torch.randint(256, (3, 48, width), dtype=torch.uint8) for width in (64, 50)]


def tensors_of(task, model):
    return copy_tensors(model, moving_keys(task.roles(model)))


def shuffled(task, tensors):
    for layer in task.hidden_layers():
        tensors = permuted(tensors, layer, torch.randperm(len(tensors[layer.rows[0]])))
    return tensors


def jittered(tensors, size):
    return {
        key: t + size * t.std().nan_to_num() * torch.randn_like(t) if "head" in key else t
        for key, t in tensors.items()
    }


def test_reordering_hidden_units_changes_no_output(task):
    model, maps = task.build().eval(), [torch.randn(1, 48, 6, 8)]
    for parameter in model.parameters():
        parameter.data.normal_(std=0.05)  # biases too
    boxes = torch.tensor([[[2.0, 3, 40, 30]]])

    def outputs():
        return *model.proposal_head(maps), *model.regions(maps[0], boxes)[1:]

    before = outputs()
    load_tensors(model, shuffled(task, tensors_of(task, model)))
    torch.testing.assert_close(outputs(), before)


def test_fedma_recovers_a_known_permutation(task):
    model = task.build()
    strategy, first = FedMa(FedMa.Options()), tensors_of(task, model)
    strategy.work = Workspace(task, model, task.roles(model), [], 0, 1, 1, "float32")
    second = jittered(first, 0.5)
    found = matched(shuffled(task, second), first, task.hidden_layers())
    torch.testing.assert_close(found, second, rtol=0, atol=0)

    after = strategy.aggregate(State(first), updates([first, shuffled(task, second)], [0.25, 0.75]))
    for key in strategy.work.trainable:
        expected = 0.25 * first[key].double() + 0.75 * second[key].double()
        torch.testing.assert_close(after.model[key], expected.float())


def test_a_detector_has_nothing_to_learn_from_its_copies(task, images):
    student = task.build().eval()
    loss = task.distillation_loss(student, [copy.deepcopy(student)] * 2, images)
    assert loss.item() == pytest.approx(0, abs=1e-5)


def test_distilling_draws_both_heads_to_the_teachers(task, images, device):
    student, *teachers = (task.build().to(device).eval() for _ in range(3))
    for teacher in teachers:
        for head in (teacher.proposal_head, teacher.region_head):
            head.gaussians.bias.data += 0.5
        teacher.proposal_head.objectness.bias.data -= 1
        teacher.region_head.logits.bias.data[0] += 2
    optimizer, losses = torch.optim.Adam(student.parameters(), 1e-3), []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(task.distillation_loss(student, teachers, images))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4
    assert all(p.grad.any() for name, p in student.named_parameters() if "head" in name)
    assert all(p.grad is None for teacher in teachers for p in teacher.parameters())
