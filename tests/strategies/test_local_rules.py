"""The rules with a site half, through the real local loop on a toy regression."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from client_app.batches import draw
from fedsilo_core.wire import pack
from models.roles import Role, load_tensors
from strategies.base import State
from strategies.feddg import restyled
from strategies.registry import BUILT_IN
from tests.support.toy_strategies import (
    ToySites,
    one_weight,
    points,
    start,
    updates,
    with_batch_norm,
)

WEIGHTS = {"a": 0.2, "b": 0.3, "c": 0.5}
SAMPLES = {site: points(8, shift=n, seed=n) for n, site in enumerate(WEIGHTS)}
TARGET = points(8, shift=-2, seed=9)
ON_THE_TOY = [name for name in BUILT_IN if name not in ("fedma", "feddg")]


def pair(x, y):
    return [(torch.tensor([x]), torch.tensor(y))]


def federation(name, options=()):
    strategy, state = start(
        name, with_batch_norm(), options, target=TARGET, batch_size=4, local_steps=2
    )
    return ToySites(strategy, SAMPLES, WEIGHTS), state


@pytest.mark.parametrize(("mu", "expected"), [(0.0, 1.38), (1.0, 1.36), (3.0, 1.32)])
def test_fedprox_by_hand(mu, expected):
    """w: 1 → 1.2, then by −0.1 × ((1.2 − 3) + μ(1.2 − 1))."""
    strategy, state = start("fedprox", one_weight(1), {"mu": mu}, local_steps=2)
    state = ToySites(strategy, {"a": pair(1.0, 3.0)}).play(state)
    assert state.model["0.weight"].item() == pytest.approx(expected)


@pytest.mark.parametrize("decay", ["none", "cosine"])
def test_scaffold_is_the_papers_rule_under_plain_sgd(decay):
    data = {"a": (1.0, 3.0), "b": (2.0, -1.0)}
    strategy, state = start("scaffold", one_weight(1), local_steps=2, decay=decay)
    sites = ToySites(strategy, {site: pair(*xy) for site, xy in data.items()})
    weight, c, own = 1.0, 0.0, dict.fromkeys(data, 0.0)
    for number in range(4):
        rates = [0.1 * strategy.work.task.training.rate_factor(2 * number + n) for n in (0, 1)]
        ends, changes = [], []
        for site, (x, y) in data.items():
            w = weight
            for rate in rates:
                w -= rate * ((w * x - y) * x - own[site] + c)
            changes.append((weight - w) / sum(rates) - c)
            own[site] += changes[-1]
            ends.append(w)
        weight, c = np.mean(ends), c + np.mean(changes)
        state = sites.play(state)
        assert state.model["0.weight"].item() == pytest.approx(weight, abs=1e-6)


def test_scaffold_removes_the_drift_that_fedavg_keeps():
    samples, best = {"a": pair(1.0, 3.0), "b": pair(2.0, -1.0)}, 0.2
    errors = {}
    for name in ("fedavg", "scaffold"):
        strategy, state = start(name, one_weight(1), local_steps=10, learning_rate=0.05)
        errors[name] = abs(ToySites(strategy, samples).play(state, 15).model["0.weight"] - best)
    assert errors["fedavg"] > 0.1
    assert errors["scaffold"] < 1e-3


def test_scaffold_forgets_a_site_that_is_missing_or_lost_its_state():
    sites, state = federation("scaffold")
    state = sites.play(state)
    sites.names = ["a", "b"]
    del sites.memory["b"]
    state = sites.play(state)
    assert state.memory["variate"].keys() == set(sites.strategy.work.trainable)
    for key, c in state.memory["variate"].items():
        torch.testing.assert_close(c, 0.4 * sites.memory["a"][key] + 0.6 * sites.memory["b"][key])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "radam"])
@pytest.mark.parametrize("local_steps", [1, 2])
def test_fedsgd_equals_pooled_training(optimizer, local_steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    training = {"optimizer": optimizer, "momentum": 0.9, "weight_decay": 0.01, "clip_norm": 0.5}
    strategy, state = start(
        "fedsgd", model, batch_size=2, local_steps=local_steps, decay="cosine", **training
    )
    state = ToySites(strategy, SAMPLES).play(state, 7)

    pooled, training = copy.deepcopy(model).double(), strategy.work.task.training
    pooled_optimizer = training.make_optimizer([{"params": pooled.parameters()}])
    for first in range(0, 7 * local_steps, local_steps):
        steps = range(first, first + local_steps)
        batch = [p for s in SAMPLES for n in steps for p in draw(SAMPLES[s], n, 2, 0, s, "train")]
        x, y = (torch.stack(column).double() for column in zip(*batch, strict=True))
        pooled_optimizer.zero_grad()
        ((pooled(x)[:, 0] - y).square().mean() / 2).backward()
        nn.utils.clip_grad_norm_(pooled.parameters(), 0.5)
        pooled_optimizer.param_groups[0]["lr"] = 0.1 * training.rate_factor(steps[-1])
        pooled_optimizer.step()
    expected = {key: tensor.float() for key, tensor in pooled.state_dict().items()}
    torch.testing.assert_close(state.model, expected)


def test_fedbn_sites_keep_their_own_layers():
    sites, state = federation("fedbn")
    state = sites.play(state)
    spoilt = {key: tensor + 5 for key, tensor in state.model.items() if key.startswith("2.")}
    other = copy.deepcopy(sites)
    after, other_after = sites.play(state), other.play(State(state.model | spoilt))
    assert pack({"": after.model}) == pack({"": other_after.model})


def test_fedbn_takes_the_global_statistics_from_the_target():
    sites, state = federation("fedbn")
    state = sites.play(state)
    model = with_batch_norm()
    load_tensors(model, state.model)
    expected = model.double()[:2](torch.stack([x for x, _ in TARGET]).double()).mean(0)
    torch.testing.assert_close(state.model["2.running_mean"], expected.float())
    assert state.model["2.num_batches_tracked"] == 2


def test_distill_by_hand():
    """The mean has weight 2.5 and the ensemble 2; one step of 0.1 × 0.5 on (2.5 − 2) × 2²."""
    options = {"steps": 1, "rate": 0.5}
    strategy, state = start("distill", one_weight(0), options, target=pair(2.0, 0.0))
    models = [{"0.weight": torch.tensor([[w]])} for w in (1.0, 3.0)]
    after = strategy.aggregate(state, updates(models, [0.25, 0.75]))
    assert after.model["0.weight"].item() == pytest.approx(2.4)


@pytest.mark.parametrize("name", [n for n in ON_THE_TOY if n not in ("median", "trimmed-mean")])
def test_statistics_are_the_weighted_mean_and_frozen_tensors_stay(name):
    sites, state = federation(name, {"target-images": 0} if name == "fedbn" else {})
    work = sites.strategy.work
    before = copy.deepcopy(work.model)
    state = sites.play(state, 2)
    for key, role in work.roles.items():
        if role is Role.STATISTIC:
            parts = (w * sites.replies[site].model[key] for site, w in state.weights.items())
            torch.testing.assert_close(state.model[key], sum(parts))
        elif role is Role.FROZEN:
            assert key not in state.model
            assert torch.equal(work.model.state_dict()[key], before.state_dict()[key])
    for now, old in zip(work.model.parameters(), before.parameters(), strict=True):
        assert (now.requires_grad, now.grad) == (old.requires_grad, None)
    assert work.model[2].momentum == before[2].momentum


@pytest.mark.parametrize("name", ON_THE_TOY)
def test_a_round_can_be_tried_again_from_the_same_state(name):
    sites, state = federation(name)
    state = sites.play(state)
    sites.names = ["a", "c"]
    kept, retried = pack({"model": state.model} | state.memory), copy.deepcopy(sites)
    retried.strategy = sites.strategy
    first, second = sites.play(state), retried.play(state)
    assert pack({"model": state.model} | state.memory) == kept
    assert pack({"": first.model} | first.memory) == pack({"": second.model} | second.memory)
    assert first.weights.keys() == {"a", "c"}
    assert sum(first.weights.values()) == pytest.approx(1)


@pytest.mark.parametrize("window", [0.0, 0.1, 0.49])
def test_amplitude_mixing_against_a_whole_fft(window):
    torch.manual_seed(0)
    image, style = torch.randint(256, (3, 24, 35)), torch.randint(100, (3, 31, 20))
    own, foreign = (np.fft.fft2(x.numpy(), norm="forward") for x in (image, style))
    highest = int(window * 20)
    low = (slice(None), *np.ix_(*[range(-highest, highest + 1)] * 2))
    amplitude = 0.3 * abs(own[low]) + 0.7 * abs(foreign[low])
    own[low] = amplitude * np.exp(1j * np.angle(own[low]))
    expected = np.fft.ifft2(own, norm="forward").real.clip(0, 255)
    found = restyled(image.byte(), style.byte(), 0.7, window)
    assert found.dtype == torch.uint8
    assert abs(found.numpy() - expected).max() < 0.51
