from collections import Counter
from types import SimpleNamespace

import pytest
import timm.models._builder
import torch
from torch import nn

import fedsilo
from client_app.batches import draw
from client_app.local_loop import train_round
from models.task import Forward, Learner
from models.training import TrainingSettings
from strategies.base import SiteHalf, Workspace


class Toy(Learner):
    """Least squares on one weight; it counts how often each hook is called."""

    def __init__(self, model):
        self.model, self.calls = model, Counter()

    def wants_target(self, step):
        return False

    def forward(self, batch, step):
        x = torch.stack(batch.images)
        return Forward({"square": (self.model(x) - 3 * x).square().mean()}, x)

    def after_step(self, step):
        self.calls["after_step"] += 1


class CountingHalf(SiteHalf):
    def images(self, batch):
        self.memory["images"] += 1
        return batch

    def gradients(self, step):
        self.memory["gradients"] += 1


def train_toy(round_number=1, **training):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    defaults = {"optimizer": "sgd", "learning_rate": 0.01, "momentum": 0, "weight_decay": 0}
    task = SimpleNamespace(
        training=TrainingSettings(**defaults | {"clip_norm": 0, "decay": "none"} | training),
        parameter_groups=lambda model: [{"params": list(model.parameters())}],
        images=SimpleNamespace(load=lambda samples: [torch.tensor([x]) for x in samples]),
    )
    work = Workspace(task, model, {}, [], seed=0, batch_size=4, local_steps=2, precision="float32")
    learner = Toy(model)
    half = CountingHalf(None, work, {}, learner.calls)
    train_round(work, learner, half, "a", [1.0, 2.0, 3.0, 4.0], round_number, lambda *_: None)
    return model.weight.item(), learner.calls


@pytest.mark.parametrize("micro_batch", [None, 2, 3])
def test_accumulation_gives_the_same_update_and_hooks_fire_once_a_step(micro_batch):
    weight, calls = train_toy(micro_batch=micro_batch)
    assert weight == pytest.approx(3 * (1 - 0.85**2))  # the gradient is 15 (w − 3)
    assert calls == {"images": 2, "gradients": 2, "after_step": 2}


def test_the_warm_up_carries_across_rounds():
    schedule = {"schedule_steps": 8, "warm_up": 0.5}
    for number, factors in {1: (0.25, 0.5), 2: (0.75, 1), 3: (1, 1)}.items():
        left = (1 - 0.15 * factors[0]) * (1 - 0.15 * factors[1])
        assert train_toy(number, **schedule)[0] == pytest.approx(3 * (1 - left))


def test_every_epoch_sees_every_image_once_in_an_order_of_its_own():
    drawn = [n for step in range(10) for n in draw(range(15), step, 3, 0, "site")]
    assert sorted(drawn[:15]) == sorted(drawn[15:]) == list(range(15))
    assert drawn[:15] != drawn[15:]
    assert draw(range(15), 0, 15, 0, "another site") != drawn[:15]


@pytest.mark.parametrize("task", ["detection", "captioning"])
def test_sites_download_nothing(task, request, tmp_path, monkeypatch):
    loads = []

    def record(*arguments, **options):
        loads.append("server" if not list(tmp_path.glob("sites/*")) else "site")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", record)
    file = request.getfixturevalue(f"{task}_experiment")
    run = fedsilo.run(file, tmp_path, {"model.pretrained": True, "rounds": 1}, in_process=True)
    fedsilo.load_model(run.model)
    assert loads == ["server"]
