import pytest
import torch

from fedsilo_core.errors import UserError
from server_app.experiment import Experiment
from simulation.plan import Machine, make_plan


def plan(machine, sites=3, preset="small", **resources):
    tables = {f"s{n}": {"train": "x"} for n in range(sites)}
    values = {"task": "detection", "preset": preset, "sites": tables, "resources": resources}
    return make_plan(Experiment.parse(values), machine)


@pytest.mark.parametrize(
    ("machine", "sites", "expected"),
    [
        (Machine(2, 24), 3, (1, 2, 0)),
        (Machine(2, 24), 2, (2, 1, 0)),
        (Machine(16, 64), 3, (3, 5, 0)),
        (Machine(16, 8), 8, (1, 16, 0)),
        (Machine(4, 64, (24,)), 3, (3, 1, 0.333)),
        (Machine(4, 64, (6,)), 3, (1, 4, 1)),
        (Machine(64, 256, (80,) * 4), 3, (3, 8, 1)),
        (Machine(64, 256, (80,) * 4), 8, (8, 8, 0.5)),
    ],
)
def test_clients_threads_and_gpu_share(machine, sites, expected):
    made = plan(machine, sites)
    assert (made.clients, made.cpus_per_client, made.gpus_per_client) == expected
    assert made.clients * made.cpus_per_client <= machine.cpus
    assert made.gpus == min(len(machine.gpu_gib), made.clients)


def test_the_paper_model_gets_a_card_of_its_own():
    assert plan(Machine(16, 64, (24, 24)), preset="paper").gpus_per_client == 1


def test_overrides():
    machine = Machine(8, 64, (24,))
    assert str(plan(machine, device="cpu", clients=2)) == (
        "3 sites on 2 clients, each with 4 CPUs and no GPU"
    )
    with pytest.raises(UserError, match="8 CPUs can serve only 2"):
        plan(machine, clients=3, **{"cpus-per-client": 4})


def test_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="a GPU was asked for, but PyTorch sees none"):
        plan(Machine(2, 24), device="cuda")
