import copy

import pytest
import torch
from torch import nn

import fedsilo
from models.backbones import Backbone
from models.explain.changes import rms
from models.explain.robust import RobustLearner
from models.task import Batch, Forward, Learner
from models.training import TrainingSettings
from tests.support.small_runs import same_weights


class Noisy(Learner):
    """Draws a random view, and notes what reaches the backbone."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(Backbone("test_resnet", [8], live_statistics=True))
        self.views, self.seen = [], []
        self.model[0].register_forward_hook(lambda _, inputs, __: self.seen.append(inputs[0]))

    def forward(self, batch, step):
        self.views.append(torch.stack(batch.images) + 20 * torch.rand(len(batch.images), 1, 1, 1))
        (maps,) = self.model(self.views[-1])
        return Forward({"loss": maps[:, 0, 0].mean()}, maps)


def one_step(step=99, channels=3, **settings):
    learner = Noisy()
    images = list(torch.randint(80, 160, (8, channels, 32, 32)).byte().expand(-1, 3, -1, -1))
    training = TrainingSettings(schedule_steps=100, **settings)
    robust = RobustLearner(learner, learner.model, training) if settings else learner
    return learner, robust.forward(Batch([], images), step).losses["loss"].item()


@pytest.mark.parametrize("steps", [1, 3])
def test_the_change_fills_its_budget_raises_the_loss_and_leaves_no_trace(steps):
    plain, plain_loss = one_step()
    robust, loss = one_step(robust_budget=0.01, robust_share=1.0, robust_steps=steps)
    assert all(torch.equal(view, plain.views[0]) for view in robust.views)
    sizes = rms(robust.seen[-1] - robust.views[-1]).flatten()
    assert 0.7 * 2.55 < sizes.min() <= sizes.max() < 2.551
    assert loss > plain_loss
    assert robust.model[0].body.bn1.num_batches_tracked == 1
    assert all(parameter.grad is None for parameter in robust.model.parameters())
    assert not robust.model[0]._forward_pre_hooks


def test_a_share_is_changed_by_a_rising_budget_and_grey_stays_grey():
    learner, _ = one_step(step=4, channels=1, robust_budget=0.05)
    change = learner.seen[-1] - learner.views[-1]
    assert {round(size, 2) for size in rms(change).flatten().tolist()} == {0, 2.55}
    assert (change == change[:, :1]).all()


def test_a_teacher_copied_during_a_step_is_never_attacked():
    class Copying(Noisy):
        def forward(self, batch, step):
            self.teacher = copy.deepcopy(self.model[0]).eval()
            return super().forward(batch, step)

    learner, images = Copying(), [torch.full((3, 32, 32), 99, dtype=torch.uint8)] * 2
    training = TrainingSettings(robust_budget=0.05, robust_share=1.0)
    RobustLearner(learner, learner.model, training).forward(Batch([], images), 0)
    learner.teacher(torch.full((2, 3, 32, 32), 300.0))
    assert (learner.seen[-1] == 300).all()


@pytest.mark.parametrize("task", ["detection", "captioning"])
def test_robust_training_runs_in_a_federation(task, request, tmp_path):
    file = request.getfixturevalue(f"{task}_experiment")
    settings = {"rounds": 1, "strategy": "fedprox", "report.samples": 0, "report.cross-site": False}
    for name, budget in {"plain": 0.0, "robust": 0.02}.items():
        changed = settings | {"training.robust-budget": budget}
        run = fedsilo.run(file, tmp_path / name, changed, in_process=True)
        assert run.summary["status"] == "completed"
    assert not same_weights(tmp_path / "plain", tmp_path / "robust")
