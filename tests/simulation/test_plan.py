import itertools
from collections import Counter

import pytest

from fedsilo_core.errors import UserError
from server_app.experiment import Experiment
from simulation.cluster import plan_cluster
from simulation.footprint import Footprint
from simulation.machine import Card, Machine
from simulation.plan import Demand, make_plan

SMALL, PAPER = Footprint(2.5, 4, 1), Footprint(5, 20, 3)


def machine(cpus, gib, *cards):
    return Machine(cpus, gib, tuple(Card(n, str(n), free) for n, free in enumerate(cards)))


def experiment(sites=3, preset="small", **resources):
    tables = {f"s{n}": {"train": "x"} for n in range(sites)}
    resources = {key.replace("_", "-"): value for key, value in resources.items()}
    values = {"task": "detection", "preset": preset, "sites": tables, "resources": resources}
    return Experiment.parse(values)


def plan(on, sites=3, need=SMALL, runs=1, **settings):
    return make_plan(Demand.of([experiment(sites, **settings)], runs), on, lambda: need)


def by_card(made):
    return dict(Counter(card.index for lane in made.lanes for card in lane.cards))


@pytest.mark.parametrize(
    ("on", "sites", "clients", "threads"),
    [
        (machine(2, 24), 3, 1, 2),
        (machine(2, 24), 2, 2, 1),
        (machine(16, 64), 3, 3, 5),
        (machine(16, 9), 8, 2, 8),
        (machine(16, 2), 8, 1, 16),
    ],
)
def test_clients_and_threads_on_cpus(on, sites, clients, threads):
    made = plan(on, sites)
    assert (made.clients, made.threads, made.is_tight) == (clients, threads, on.free_gib == 2)
    assert made.federation_config().endswith("num-gpus=0.0")


@pytest.mark.parametrize(
    ("on", "settings", "measures"),
    [
        (machine(2, 4), {}, False),
        (machine(16, 64), {}, False),
        (machine(16, 8), {"clients": 3}, False),
        (machine(16, 8), {}, True),
        (machine(16, 512), {"preset": "paper"}, True),
        (machine(16, 512, 80), {}, True),
    ],
)
def test_memory_is_measured_where_it_can_matter(on, settings, measures):
    calls = []
    make_plan(Demand.of([experiment(**settings)], 1), on, lambda: calls.append(1) or SMALL)
    assert len(calls) == measures


@pytest.mark.parametrize(
    ("cards", "sites", "need", "expected", "server"),
    [
        ((24,), 3, SMALL, {0: 3}, 0),
        ((12.5,), 3, SMALL, {0: 2}, 0),  # three would fit without the server
        ((80,), 8, SMALL, {0: 4}, 0),
        ((80,) * 4, 3, SMALL, {1: 1, 2: 1, 3: 1}, 0),
        ((80,) * 4, 8, SMALL, dict.fromkeys(range(4), 2), 0),
        ((6, 2, 24), 8, SMALL, {0: 1, 2: 4}, 2),
        ((22, 8), 3, PAPER, {0: 1}, 1),  # the server takes the card that no client can use
        ((24, 24), 3, PAPER, {0: 1, 1: 1}, 0),
        ((80, 80), 3, None, {0: 1, 1: 1}, 0),
    ],
)
def test_clients_go_where_they_fit(cards, sites, need, expected, server):
    made = plan(machine(64, 256, *cards), sites, need)
    assert (by_card(made), made.lanes[0].server_card.index) == (expected, server)
    assert not made.is_tight


def test_a_client_that_fits_nowhere_gets_the_freest_card_and_a_warning():
    made = plan(machine(8, 64, 6, 16), need=PAPER)
    assert (by_card(made), made.is_tight) == ({1: 1}, True)


def test_no_plan_takes_more_than_there_is():
    cards = [(), (24,), (6, 40), (80,) * 4]
    for cpus, gib, free, sites, runs in itertools.product(
        (1, 2, 7, 64), (7, 30, 500), cards, (1, 3, 50), (1, 2, 9)
    ):
        made = plan(on := machine(cpus, gib, *free), sites, runs=runs)
        clients = sum(lane.clients for lane in made.lanes)
        assert 1 <= clients * made.threads <= cpus
        assert (clients + len(made.lanes)) * SMALL.host <= gib
        assert made.clients <= sites
        assert len(made.lanes) <= runs
        for card in on.cards:
            servers = sum(lane.server_card == card for lane in made.lanes)
            used = by_card(made).get(card.index, 0) * SMALL.client + servers * SMALL.server
            assert used <= card.free_gib
        if not free and gib == 500:
            assert made.threads == plan(on, sites).threads


@pytest.mark.parametrize(
    ("on", "settings", "lanes"),
    [
        (machine(16, 64), {}, 1),
        (machine(128, 512), {}, 2),
        (machine(16, 64), {"cpus_per_client": 1}, 5),
        (machine(16, 24), {"cpus_per_client": 1}, 2),
        (machine(16, 64), {"clients": 6}, 2),
        (machine(32, 256, 80, 80, 80), {}, 4),
        (machine(32, 256, 80, 80, 80), {"clients": 3}, 1),
    ],
)
def test_runs_go_side_by_side_where_there_is_room(on, settings, lanes):
    assert [lane.clients for lane in plan(on, runs=9, **settings).lanes] == [3] * lanes


def test_new_runs_get_the_threads_of_those_that_have_begun():
    demand = Demand.of([experiment(), experiment(cpus_per_client=3)], 1)
    assert make_plan(demand, machine(16, 64), lambda: SMALL).threads == 3


def test_the_printed_plan_gives_the_memory():
    assert str(plan(machine(4, 64, 9.5, 5))).splitlines() == [
        "3 sites on 3 clients, each with 1 CPU, 2.5 GiB of memory (measured) and 4.0 GiB of a GPU",
        "  GPU 0, 9.5 GiB free: 2 clients and 1 server of 1.0 GiB",
        "  GPU 1, 5.0 GiB free: 1 client",
    ]


def test_overrides():
    on = machine(8, 60, 24)
    assert str(plan(on, device="cpu", clients=2)) == (
        "3 sites on 2 clients, each with 4 CPUs, room for 20.0 GiB of memory and no GPU"
    )
    crowded = plan(on, sites=8, clients=8)
    assert (by_card(crowded), crowded.is_tight) == ({0: 8}, True)
    with pytest.raises(UserError, match="8 CPUs can serve only 2"):
        plan(on, clients=3, cpus_per_client=4)
    with pytest.raises(UserError, match="a GPU was asked for, but PyTorch sees none"):
        plan(machine(2, 24), device="cuda")


@pytest.mark.parametrize(
    ("nodes", "sites", "settings", "expected"),
    [
        ([machine(8, 64)] * 2, 4, {}, (4, 4, (4, 0))),
        ([machine(8, 6)] * 2, 8, {}, (4, 4, (4, 0))),
        ([machine(64, 64)] * 9, 3, {}, (3, 16, (64, 0))),
        ([machine(8, 64)] * 2, 4, {"clients": 1, "cpus_per_client": 2}, (1, 2, (8, 0))),
        ([machine(4, 8), machine(16, 64, 80, 80)], 2, {}, (2, 8, (8, 1))),
        ([machine(12, 64, 80), machine(12, 64, 14)], 9, {}, (6, 4, (4, 0.333))),
    ],
)
def test_a_clusters_workers_fit_its_smallest_node(nodes, sites, settings, expected):
    demand = Demand.of([experiment(sites, **settings)], 1)
    made = plan_cluster(demand, nodes, lambda: SMALL, "head:6379")
    assert (made.clients, made.threads, made.shares) == expected
