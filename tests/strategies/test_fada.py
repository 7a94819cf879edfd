import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsilo_core.wire import pack
from strategies.fada.adversaries import WIDTH, Alignment, Disentanglement
from strategies.fada.attention import gain, gap_statistic
from tests.support.toy_strategies import ToySites, points, start, updates, with_batch_norm

PARTS = {"alignment", "class", "confusion", "information", "reconstruction"}


def test_the_gap_statistic_of_a_worked_example():
    """A 3-4-5 triangle gives 2 × 12/(2 × 3), a pair 2 apart 2 × 2/(2 × 2), a lone point 0."""
    places = np.array([[0, 0], [3, 0], [0, 4], [20, 0], [20, 2], [50, 50]], float)
    assert gap_statistic(places, np.array([0, 0, 0, 1, 1, 3])) == pytest.approx(4 + 1)


@pytest.fixture
def corners():
    """The target is the points (±1, ±1), and a model stretches their second coordinate."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    target = [(torch.tensor([x, y]), None) for x in (-1.0, 1.0) for y in (-1.0, 1.0)]
    options = {"clusters": 2, "temperature": 0.5, "floor": 0.2}
    strategy, state = start("fada", model, options, target=target)

    def stretched(height, scale=1.0, shift=0.0):
        weight = scale * torch.diag(torch.tensor([1, height]))
        return state.model | {"0.weight": weight, "0.bias": torch.full((2,), shift)}

    return strategy, state.next(stretched(3 / 4)), stretched


def test_the_weights_of_a_worked_example(corners):
    """On the unit circle, a pair is 2h/√(1 + h²) apart, and that is also I."""
    strategy, state, stretched = corners
    models = [stretched(5 / 12), stretched(20 / 21)]
    gaps = [strategy.gap(model) for model in (state.model, *models)]
    assert gaps == pytest.approx([6 / 5, 10 / 13, 40 / 29])

    after = strategy.aggregate(state, updates(models, [0.25, 0.75]))
    prior, gains = np.array([0.25, 0.75]), 1 - np.array([10 / 13, 40 / 29]) / (6 / 5)
    attention = prior * np.exp(gains / 0.5)
    weights = 0.8 * attention / attention.sum() + 0.2 * prior
    assert list(after.weights.values()) == pytest.approx(weights)
    assert after.model["0.weight"][1, 1].item() == pytest.approx(weights @ [5 / 12, 20 / 21])


def test_no_model_wins_by_shrinking_shifting_or_collapsing(corners):
    strategy, _, stretched = corners
    assert strategy.gap(stretched(3 / 4, scale=0.25, shift=8)) == pytest.approx(6 / 5)
    for broken in (stretched(1.0, scale=0.0), stretched(1.0, scale=3e38, shift=3e38)):
        assert gain(6 / 5, strategy.gap(broken)) == -1


def test_the_identifier_learns_the_domains_and_the_model_is_pushed_to_source():
    torch.manual_seed(0)
    alignment, source = Alignment(8), torch.randn(32, 8)
    target = (torch.randn(32, 8) + 3 * torch.eye(8)[0]).requires_grad_()
    for _ in range(200):
        loss = alignment(source, target)

    def is_source(features):
        return alignment.identifier(functional.layer_norm(features, [8])).double().sigmoid()

    assert is_source(source).mean() > 0.8 > 0.2 > is_source(target).mean()
    by_hand = -is_source(source).log().mean() - is_source(target).log().mean()
    assert loss.item() == pytest.approx(by_hand.item())
    loss.backward()
    assert is_source(target - target.grad).mean() > is_source(target).mean()


def test_the_information_estimate_by_hand():
    torch.manual_seed(0)
    network, parts, order = Disentanglement(4, 2), 9 * torch.randn(3, 2 * WIDTH), [2, 0, 1]

    def statistic(a, b):
        pair = torch.cat([parts[a, :WIDTH], parts[b, WIDTH:]])
        return 5 * math.tanh(network.estimator(pair).item() / 5)

    joint = np.mean([statistic(n, n) for n in range(3)])
    apart = np.mean([math.exp(statistic(n, order[n])) for n in range(3)])
    found = network.information(parts, torch.tensor(order)).item()
    assert found == pytest.approx(joint - math.log(apart), abs=1e-5)


def test_each_term_of_the_disentanglement_falls_when_it_is_minimised():
    def means(**weights):
        torch.manual_seed(0)
        network, features, seen = Disentanglement(6, 2), torch.randn(64, 6), []
        for _ in range(100):
            terms = network(features, (features[:, 0] > features[:, 1]).long())
            sum(weights.get(name, 1) * term for name, term in terms.items()).backward()
            network.step()
            seen.append([term.item() for term in terms.values()])
        return dict(zip(terms, np.mean(seen[50:], 0), strict=True))

    # The information term would do the confusion term's work too, so they are tried apart.
    for name in ("class", "confusion", "information", "reconstruction"):
        rest = {"confusion": 0, "information": 0}
        assert means(**rest | {name: 1})[name] < means(**rest | {name: 0})[name] / 2, name


def federation(options):
    strategy, state = start(
        "fada", with_batch_norm(), options, target=points(8, 2), batch_size=4, local_steps=3
    )
    return ToySites(strategy, {"a": points(8, seed=1), "b": points(8, seed=2)}), state


@pytest.mark.parametrize(
    ("off", "gone"),
    [
        ({"attention": False}, set()),
        ({"alignment": 0}, {"alignment"}),
        ({"disentanglement": 0}, PARTS - {"alignment"}),
        ({"information": 0}, {"information"}),
        ({"reconstruction": 0}, {"reconstruction"}),
    ],
)
def test_each_part_matters_and_can_be_switched_off(off, gone):
    (whole, state), (sites, _) = federation({}), federation(off)
    assert pack({"": whole.play(state, 2).model}) != pack({"": sites.play(state, 2).model})
    assert sites.replies["a"].losses.keys() == {"error"} | {f"fada_{n}" for n in PARTS - gone}


def test_only_the_model_leaves_a_site_and_the_adversaries_live_on():
    (sites, state), (forgetful, _) = federation({}), federation({})
    state, _ = sites.play(state), forgetful.play(state)
    assert sites.replies["a"].tensors.keys() == {"model"}
    assert sites.replies["a"].model.keys() == state.model.keys()
    assert sites.replies["a"].model["2.num_batches_tracked"] == 3  # the target pass is not counted
    forgetful.memory.clear()
    assert pack({"": sites.play(state).model}) != pack({"": forgetful.play(state).model})
