"""Strategies on a toy regression, small enough to be calculated by hand."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

from client_app.local_loop import train_round
from fedsilo_core.wire import pack, unpack
from models.roles import copy_tensors, load_tensors, moving_keys
from models.task import Forward, Instances, Learner, Task
from models.training import TrainingSettings
from server_app.checks import check_tensors
from strategies.base import State, Update, Workspace
from strategies.registry import strategy_class

PLAIN_SGD = {"optimizer": "sgd", "learning_rate": 0.1, "momentum": 0.0, "weight_decay": 0.0}
PLAIN_SGD |= {"warm_up": 0.0, "decay": "none", "clip_norm": 0.0, "schedule_steps": 8}


class Regression(Task):
    """A sample is a pair x, y, and its "image" is x. All layers but the last give the features."""

    def __init__(self, **training):
        self.training = TrainingSettings(**PLAIN_SGD | training)
        self.images = SimpleNamespace(load=lambda samples: [x for x, _ in samples])

    def learner(self, model, train):
        return HalfSquaredError(model)

    def features(self, model, images):
        return model[:-1](torch.stack(images))

    def distillation_loss(self, student, teachers, images):
        x = torch.stack(images)
        wanted = torch.stack([teacher(x) for teacher in teachers]).mean(0).detach()
        return (student(x) - wanted).square().mean() / 2


class HalfSquaredError(Learner):
    def __init__(self, model):
        self.model = model

    def forward(self, batch, step):
        y = torch.stack([y for _, y in batch.samples])
        features = self.model[:-1](torch.stack(batch.images))
        loss = (self.model[-1](features)[:, 0] - y).square().mean() / 2
        return Forward({"error": loss}, features, Instances(features, (y > 0).long(), 2))


def one_weight(value):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, value)
    return model


def with_batch_norm():
    torch.manual_seed(0)
    frozen = nn.Linear(3, 4).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def points(count, shift=0.0, seed=0):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed)) + shift
    return list(zip(x, x[:, 0] - x[:, 1], strict=True))


def start(name, model, options=(), *, target=(), batch_size=1, local_steps=1, **training):
    """A strategy that is ready for round 1, and its state."""
    kind, task = strategy_class(name), Regression(**training)
    strategy = kind(kind.Options.parse(dict(options)))
    roles = task.roles(model)
    scratch = copy.deepcopy(model)
    strategy.work = Workspace(task, scratch, roles, target, 0, batch_size, local_steps, "float32")
    return strategy, State(copy_tensors(model, moving_keys(roles)), round=1)


def updates(models, weights=None):
    weights = weights or [1 / len(models)] * len(models)
    rows = enumerate(zip(models, weights, strict=True))
    return iter([Update(f"site{n}", weight, {"model": model}) for n, (model, weight) in rows])


class ToySites:
    """Runs the real local loop on each site's samples, and keeps the last replies."""

    def __init__(self, strategy, samples, weights=None):
        self.strategy, self.samples, self.names = strategy, samples, list(samples)
        self.weights = weights or dict.fromkeys(samples, 1 / len(samples))
        self.memory, self.local, self.replies, self.round = {}, {}, {}, 0

    def play(self, state, rounds=1):
        for _ in range(rounds):
            self.round += 1
            state = self.strategy.round(State(state.model, state.memory, round=self.round), self)
        return state

    def call(self, verb, send, expect):
        work, kind = self.strategy.work, self.strategy.Site
        own = kind.local_keys(work.roles)
        for site in self.names:
            model = copy.deepcopy(work.model).train()
            load_tensors(model, send["model"] | self.local.get(site, {}))
            here = Workspace(**vars(work) | {"model": model})
            half = kind(self.strategy.options, here, unpack(pack(send)), self.memory.get(site, {}))
            learner, samples = work.task.learner(model, None), self.samples[site]
            losses = train_round(here, learner, half, site, samples, self.round, lambda *_: None)
            reply = half.finish({"model": copy_tensors(model, send["model"].keys() - own)})
            self.memory[site], self.local[site] = half.memory, copy_tensors(model, own)
            self.replies[site] = Update(site, self.weights[site], unpack(pack(reply)), losses)
            check_tensors(self.replies[site].tensors, expect, work.roles)
            yield self.replies[site]
