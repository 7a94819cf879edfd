"""The plan through real Ray. Its GPUs are simulated, so the sites compute on the CPU."""

import gc
import json
import socket
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
from flwr.supercore.task_identity import TaskIdentity

import fedsilo
from client_app.records import to_records
from client_app.session import Session
from client_app.worker import Worker
from fedsilo_core.errors import UserError
from fedsilo_core.wire import Packet
from models.detector.learner import Teacher
from server_app.experiment_file import load_experiment
from server_app.grid import GridTransport
from server_app.run_folder import RunFolder
from server_app.superlinks import free_port
from simulation import guardian, planning, ray_head, stage
from simulation.footprint import Footprint
from simulation.machine import Card, Machine
from tests.support.processes import wait_for
from tests.support.small_runs import same_weights

QUICK = {"rounds": 1, "local-steps": 1, "report.samples": 0, "report.cross-site": False}
WITNESS = """
import json, os, torch
from fedsilo import SiteHalf
from strategies.registry import strategy_class

class Half(SiteHalf):
    def gradients(self, step):
        seen = [os.environ.get("CUDA_VISIBLE_DEVICES"), torch.get_num_threads(), os.getsid(0)]
        with open(os.path.join(FOLDER, f"{os.getpid()}.seen"), "w") as file:
            json.dump(seen, file)

class Witness(strategy_class("fedavg")):
    Site = Half
"""


@pytest.fixture
def witnessed(tmp_path, monkeypatch):
    """Settings under which each worker leaves its GPU, threads and session in a file."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "witness.py").write_text(f"FOLDER = {str(tmp_path)!r}\n{WITNESS}")
    return QUICK | {"strategy": f"{tmp_path}/witness.py:Witness"}


def workers(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.seen")]


@pytest.mark.flower
@pytest.mark.parametrize(
    ("cards", "seeds", "expected"),
    [
        pytest.param({"15": 9.5, "12": 1, "17": 4}, 1, [["15", "15", "17"]], id="unequal cards"),
        pytest.param({"15": 13, "17": 13}, 2, None, id="side by side", marks=pytest.mark.slow),
    ],
)
def test_workers_get_their_cards(
    detection_experiment, witnessed, tmp_path, monkeypatch, capsys, cards, seeds, expected
):
    here = Machine(6, 64, tuple(Card(n, *card) for n, card in enumerate(cards.items())))
    monkeypatch.setattr(Machine, "here", lambda **_: here)
    monkeypatch.setattr(planning, "_measured", lambda *_: Footprint(1, 4, 1))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(cards))
    settings = witnessed | {"resources.device": "auto"}
    done = fedsilo.compare(detection_experiment, {}, tmp_path / "out", settings, seeds=seeds)
    assert not done.failed
    lanes = defaultdict(list)
    for card, threads, session in workers(tmp_path):
        assert threads == 1
        lanes[session].append(card)
    assert len(lanes) == seeds
    if expected:
        assert [sorted(lane) for lane in lanes.values()] == expected
    else:
        assert sorted(card for card, *_ in workers(tmp_path)) == ["15"] * 3 + ["17"] * 3
        said = capsys.readouterr().err
        assert said.index("run 2/2") < said.index("round 1/1")
    in_turn = fedsilo.compare(
        detection_experiment, {}, tmp_path / "b", QUICK, seeds=seeds, in_process=True
    )
    for one, other in zip(done.results, in_turn.results, strict=True):
        assert same_weights(done.folder / one["folder"], in_turn.folder / other["folder"])


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """A Ray node of two CPUs on loopback, which fedsilo has not started."""
    folder, port = tmp_path_factory.mktemp("ray"), free_port()
    environment = stage.private_environment(folder, port, own_ray=True)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        command = [sys.executable, "-P", ray_head.__file__, str(port), "2", "0"]
        environment["RAY_TMPDIR"] = short
        head = subprocess.Popen(command, env=environment, cwd=folder, start_new_session=True)
        try:
            wait_for(lambda: list(Path(short).glob("ray/session_latest/sockets/raylet")))
            yield head, f"127.0.0.1:{port}"
        finally:
            guardian.end_session(head.pid)
            head.wait()


@pytest.mark.flower
def test_a_run_on_a_cluster_leaves_it_running(
    detection_experiment, witnessed, cluster, tmp_path, capsys
):
    head, address = cluster
    done = fedsilo.run(detection_experiment, tmp_path / "a", witnessed, ray_address=address)
    assert "on 2 clients, each with 1 CPU" in (said := capsys.readouterr().err)
    assert f"(measured) and no GPU, on the cluster at {address}" in said
    assert {session for *_, session in workers(tmp_path)} == {head.pid}
    assert "raylet" in {child.name() for child in psutil.Process(head.pid).children()}
    alone = fedsilo.run(detection_experiment, tmp_path / "b", QUICK, in_process=True)
    assert same_weights(done.folder, alone.folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ray_address": "auto"}, "takes HOST:PORT"),
        ({"ray_address": "ray://127.0.0.1:1"}, "takes HOST:PORT"),
        ({"ray_address": "127.0.0.1:{port}"}, "no Ray cluster answers"),
        ({"ray_address": "127.0.0.1:{port}", "in_process": True}, "cannot go with"),
        ({"ray_address": "127.0.0.1:{port}", "coordinator": "kit"}, "cannot go with"),
    ],
)
def test_a_wrong_address_is_refused(detection_experiment, tmp_path, options, message):
    children = psutil.Process().children()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = options["ray_address"].format(port=deaf.getsockname()[1])
        with pytest.raises(UserError, match=message):
            fedsilo.run(detection_experiment, tmp_path, **options | {"ray_address": address})
    assert not list(tmp_path.iterdir())
    assert psutil.Process().children() == children


def test_a_worker_keeps_one_model_and_indexes_once(detection_experiment, tmp_path, monkeypatch):
    """No teacher outlives its message, even without the collector of cycles."""
    handle, index = Worker.handle, Session._index
    models, alive, indexed, teachers = weakref.WeakSet(), [], [], []

    def counting(self, packet, folder):
        reply = handle(self, packet, folder)
        models.add(self._session.model)
        alive.append(len(models))
        return reply

    def noting(self, folder, *others):
        indexed.append(folder.path.name)
        return index(self, folder, *others)

    monkeypatch.setattr(Worker, "handle", counting)
    monkeypatch.setattr(Teacher, "follow", lambda t, s: teachers.append(models.add(t.model)))
    monkeypatch.setattr(Session, "_index", noting)
    gc.disable()
    try:
        settings = QUICK | {"rounds": 2, "training.burn-in": 0.0}
        fedsilo.run(detection_experiment, tmp_path, settings, in_process=True)
    finally:
        gc.enable()
    assert len(teachers) == 6
    assert set(alive) == {1}
    assert indexed == ["harbour", "highway", "tunnel"]


def test_a_cluster_gets_no_more_messages_than_clients(tmp_path, monkeypatch):
    for name in ("run_id", "task_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
    grid = Mock(get_node_ids=lambda: [7], push_messages=Mock(side_effect=[["a"], ["b"], ["c"]]))
    transport = GridTransport(grid, tmp_path, clients=2)
    tickets = [transport.send(site, Packet(site, b"")) for site in "abc"]
    assert grid.push_messages.call_count == 2
    reply = Mock(has_error=lambda: False, content=to_records(Packet("done", b"")))
    reply.metadata.reply_to_message_id = "a"
    grid.pull_messages.return_value = [reply]
    assert transport.poll(tickets[0]) == Packet("done", b"")
    assert grid.push_messages.call_count == 3


def test_a_demo_is_measured_before_its_folder_holds_a_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = RunFolder(tmp_path / "run")
    experiment = load_experiment("demo-detection", {}, folder.path)
    planning._measured([(experiment, folder)], "", lambda _: experiment.demo_data.mkdir() or [1])
    assert folder.reconcile(experiment).task == "detection"
