"""The Flower transport, on a Grid that answers when and how a test wants."""

import itertools
import random
from pathlib import Path

import pytest
from flwr.app import Error, Message
from flwr.supercore.task_identity import TaskIdentity

from client_app.records import SIMULATED_FOLDER, from_records, to_records
from client_app.site_folder import SiteFolder
from client_app.worker import Worker
from fedsilo_core.wire import Packet
from server_app.experiment_file import load_experiment
from server_app.grid import GridTransport
from server_app.run_folder import RunFolder
from server_app.runner import run_experiment
from server_app.transport import WorkerLost
from tests.support.meddling import run_meddled
from tests.support.small_runs import same_weights


class BackwardsGrid:
    """Answers the newest message first, one a pull, from nodes with random ids."""

    def __init__(self, answer):
        self.answer, self.inbox, self.ids = answer, {}, itertools.count()
        self.nodes = random.sample(range(2, 10**9), 2)

    def get_node_ids(self):
        return self.nodes

    def push_messages(self, messages):
        [message] = messages
        message.metadata.__dict__["_message_id"] = key = str(next(self.ids))
        self.inbox[key] = message
        return [key]

    def pull_messages(self, ids):
        for key in reversed(ids):
            if (content := self.answer(self.inbox[key].content)) is not None:
                return [Message(content, reply_to=self.inbox.pop(key))]
        return []


@pytest.fixture(autouse=True)
def _inside_flower(monkeypatch):
    for name in ("run_id", "task_id", "node_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)


def test_the_order_of_replies_and_the_node_ids_change_nothing(detection_experiment, tmp_path):
    worker, order = Worker(), []

    def answer(records):
        folder = Path(records["fields"][SIMULATED_FOLDER])
        order.append(folder.name)
        return to_records(worker.handle(from_records(records), SiteFolder(folder)))

    experiment = load_experiment(detection_experiment, {}, tmp_path / "a")
    run_experiment(
        experiment, RunFolder(tmp_path / "a"), lambda f: GridTransport(BackwardsGrid(answer), f)
    )
    run_meddled(detection_experiment, tmp_path / "b")
    assert order[3:6] == ["tunnel", "highway", "harbour"]
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_hung_site_gets_no_second_worker_and_its_late_reply_is_dropped(tmp_path):
    hung = {"work"}
    grid = BackwardsGrid(lambda records: None if records["fields"]["header"] in hung else records)
    transport = GridTransport(grid, tmp_path)
    transport.forget(transport.send("a", Packet("work", b"")))
    hello = transport.send("a", Packet("hello", b""))
    assert transport.poll(hello) is None
    assert len(grid.inbox) == 1
    hung.clear()
    assert [transport.poll(hello) for _ in range(2)] == [None, Packet("hello", b"")]


def test_an_error_from_flower_means_a_lost_worker(tmp_path):
    transport = GridTransport(BackwardsGrid(lambda _: Error(0, "ActorDiedError")), tmp_path)
    with pytest.raises(WorkerLost):
        transport.poll(transport.send("a", Packet("work", b"")))
