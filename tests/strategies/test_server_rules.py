"""The rules that only combine replies: against float64 by hand, and against Flower's own."""

import itertools
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedsilo_core.wire import pack
from models.roles import load_tensors
from strategies.base import Update
from strategies.median import CHUNK, middle_mean
from tests.support.toy_strategies import start, updates, with_batch_norm

WEIGHTS = [0.1, 0.15, 0.2, 0.25, 0.3]
VARIANCE, COUNTER = "2.running_var", "2.num_batches_tracked"
ADAPTIVE = {"server-rate": 0.1, "beta1": 0.9, "beta2": 0.99, "tau": 1e-3}
FLOWERS_ADAPTIVE = {"eta": 0.1, "beta_1": 0.9, "beta_2": 0.99, "tau": 1e-3}


def replies(state, count=5):
    """Sites that all moved, some further than others."""
    torch.manual_seed(state.round)
    return [
        {
            key: tensor + 0.02 * (n + 1) * torch.rand_like(tensor) * (-1) ** n
            if tensor.is_floating_point()
            else tensor + n
            for key, tensor in state.model.items()
        }
        for n in range(count)
    ]


def rounds(name, options):
    """Three rounds: the state before, the sites' models, and the state after."""
    strategy, state = start(name, with_batch_norm(), options)
    for _ in range(3):
        models = replies(state)
        after = strategy.aggregate(state, updates(models, WEIGHTS))
        yield strategy.work.trainable, state, models, after
        state = replace(after, round=state.round + 1)


def stacked(models, key):
    return np.stack([model[key].double().numpy() for model in models])


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "by_hand"),
    [
        ("fedavg", {}, lambda x: np.average(x, 0, WEIGHTS)),
        ("median", {}, lambda x: np.median(x, 0)),
        ("trimmed-mean", {"faulty": 1}, lambda x: np.sort(x, 0)[1:-1].mean(0)),
    ],
)
def test_means_and_medians_by_hand(name, options, by_hand):
    for _, _, models, after in rounds(name, options):
        for key in after.model.keys() - {COUNTER}:
            assert_close(after.model[key], by_hand(stacked(models, key)))
        assert sum(after.weights.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fedavgm", {"momentum": 0.9, "server-rate": 0.7}),
        ("fedadam", ADAPTIVE),
        ("fedyogi", ADAPTIVE),
        ("fedadam", {"beta1": 0.9}),
    ],
)
def test_server_optimisers_by_hand(name, options):
    moments = {}
    for trainable, before, models, after in rounds(name, options):
        for key in trainable:
            old, t = before.model[key].double().numpy(), before.round + 1
            change = np.average(stacked(models, key), 0, WEIGHTS) - old
            m, v = moments.get(key, (0, 0))
            if name == "fedavgm":
                m = 0.9 * m + change
                step = 0.7 * m
            else:
                m = 0.9 * m + 0.1 * change
                v = v - 0.01 * (
                    change**2 * np.sign(v - change**2) if name == "fedyogi" else v - change**2
                )
                step = 0.1 * m / (np.sqrt(v) + 1e-3)
            if name == "fedadam":
                step *= np.sqrt(1 - 0.99**t) / (1 - 0.9**t)
            if "server-rate" not in options:
                step *= np.linalg.norm(change) / np.linalg.norm(step)
            moments[key] = m, v
            assert_close(after.model[key], old + step)


@pytest.mark.parametrize(
    ("name", "options", "make_theirs"),
    [
        ("fedavg", {}, flower.FedAvg),
        ("fedprox", {}, lambda: flower.FedProx(proximal_mu=0.01)),
        (
            "fedavgm",
            {"momentum": 0.9, "server-rate": 0.7},
            lambda: flower.FedAvgM(server_momentum=0.9, server_learning_rate=0.7),
        ),
        ("fedadam", ADAPTIVE, lambda: flower.FedAdam(**FLOWERS_ADAPTIVE)),
        ("fedyogi", ADAPTIVE, lambda: flower.FedYogi(**FLOWERS_ADAPTIVE)),
        ("median", {}, flower.FedMedian),
        ("trimmed-mean", {"faulty": 1}, lambda: flower.FedTrimmedAvg(beta=0.2)),
        ("krum", {}, lambda: flower.Krum(num_malicious_nodes=1)),
        (
            "krum",
            {"faulty": 1, "keep": 3},
            lambda: flower.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=3),
        ),
    ],
)
def test_agrees_with_flower_on_trainable_tensors(name, options, make_theirs):
    theirs = make_theirs()
    for trainable, before, models, after in rounds(name, options):
        current, *records = (
            ArrayRecord({key: model[key] for key in trainable}) for model in (before.model, *models)
        )
        if isinstance(theirs, flower.FedAdam | flower.FedYogi):
            current = {key: array.numpy() for key, array in current.items()}
        theirs.current_arrays = current
        messages = [
            Message(
                RecordDict({"arrays": record, "metrics": MetricRecord({"num-examples": weight})}),
                metadata=Metadata(1, str(n), n, 0, "", "", 0, 60, "train"),
            )
            for n, (record, weight) in enumerate(zip(records, WEIGHTS, strict=True))
        ]
        result, _ = theirs.aggregate_train(before.round, messages)
        for key in trainable:
            assert_close(after.model[key], result[key].numpy())


def test_krum_by_hand():
    """With f = 1 a score sums 2 squared distances: 17, 10, 13, 29 and over 10,000."""
    strategy, state = start("krum", with_batch_norm())
    models = [state.model | {"4.bias": torch.tensor([x])} for x in (0.0, 1.0, 4.0, 6.0, 100.0)]
    after = strategy.aggregate(state, updates(models))
    assert after.model["4.bias"] == 1
    assert list(after.weights.values()) == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("count", range(1, 13))
def test_the_sorting_network_sorts_every_input(count):
    """A network that sorts all rows of zeros and ones sorts anything."""
    bits = torch.tensor(list(itertools.product([0.0, 1.0], repeat=count))).T
    for cut in range((count + 1) // 2):
        expected = bits.sort(0).values[cut : count - cut].mean(0)
        torch.testing.assert_close(middle_mean(list(bits), cut), expected)


def test_a_median_spans_chunks_and_leaves_its_inputs():
    values = torch.randn(20, 2, CHUNK + 5)
    before = values.clone()
    assert_close(middle_mean(list(values), 9), np.median(before.numpy(), 0))
    assert torch.equal(values, before)


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "krum"])
@pytest.mark.parametrize("count", [3, 5])
def test_a_wild_site_has_no_say(name, count):
    strategy, state = start(name, with_batch_norm())
    models = replies(state, count)
    models[0] = {
        k: torch.full_like(t, 3e38 if t.is_floating_point() else 10**12)
        for k, t in models[0].items()
    }
    after = strategy.aggregate(state, updates(models))
    assert after.weights["site0"] == 0
    assert all((after.model[key] - old).abs().max() < 5 for key, old in state.model.items())


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "krum"])
@pytest.mark.parametrize("count", [1, 2])
def test_robust_rules_warn_and_go_on_when_sites_are_missing(name, count, caplog):
    strategy, state = start(name, with_batch_norm())
    after = strategy.aggregate(state, updates(replies(state, 1) * count))
    assert pack({"": after.model}) == pack({"": replies(state, 1)[0]})
    assert "too few sites" in caplog.text


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadam", "median", "trimmed-mean", "krum"])
def test_counters_stay_whole(name):
    model = with_batch_norm()
    strategy, state = start(name, model)
    models = [state.model | {COUNTER: torch.tensor(count)} for count in (3, 10)]
    after = strategy.aggregate(state, updates(models))
    assert after.model[COUNTER].dtype == torch.int64
    assert after.model[COUNTER].item() in (3, 10)
    model.load_state_dict(model.state_dict() | after.model, strict=True)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_a_falling_variance_stays_positive_under_large_steps(name):
    model = with_batch_norm().eval()
    strategy, state = start(name, model, {"server-rate": 10.0})
    for _ in range(3):
        models = [reply | {VARIANCE: torch.full((4,), 0.01)} for reply in replies(state)]
        state = strategy.aggregate(state, updates(models))
        assert_close(state.model[VARIANCE], 0.01)
        assert all(group.keys() == set(strategy.work.trainable) for group in state.memory.values())
    load_tensors(model, state.model)
    assert model(torch.randn(5, 3)).isfinite().all()


def test_an_adaptive_step_without_change_is_zero():
    strategy, state = start("fedadam", with_batch_norm())
    after = strategy.aggregate(state, updates([state.model] * 2))
    assert pack({"": after.model}) == pack({"": state.model})


def test_fedavg_frees_each_reply_before_the_next():
    strategy, state = start("fedavg", with_batch_norm())
    watched = []

    def reply(site):
        assert not any(tensor() is not None for tensor in watched)
        [model] = replies(state, 1)
        watched.extend(weakref.ref(tensor) for tensor in model.values())
        return Update(site, 0.25, {"model": model})

    assert len(strategy.aggregate(state, map(reply, "abcd")).weights) == 4
