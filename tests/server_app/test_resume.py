"""No finished round is lost."""

import json
import weakref

import pytest
import torch

import fedsilo
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import read_toml
from fedsilo_core.wire import Packet, unpack
from server_app.run_folder import RunFolder
from strategies.fedavg import FedAvg
from tests.support.meddling import run_meddled
from tests.support.small_runs import metrics, same_weights

STATEFUL = {"rounds": 4, "strategy": "scaffold", "training.burn-in": 0.25}


class Stop(BaseException):
    pass


def stop_in_round(number):
    """After two of the three sites have trained and stored their state."""

    def meddle(exchange):
        if exchange.is_training("highway", number):
            raise Stop

    return meddle


def without_times(rows):
    return [{k: v for k, v in row.items() if k not in ("seconds", "bytes_up")} for row in rows]


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold", "fedbn", "fada", "fedadam"])
def test_a_run_stopped_in_round_3_of_4_equals_an_unbroken_one(
    detection_experiment, tmp_path, strategy
):
    settings = STATEFUL | {"strategy": strategy}
    with pytest.raises(Stop):
        run_meddled(detection_experiment, tmp_path / "a", settings, stop_in_round(3))
    assert {row["round"] for row in metrics(tmp_path / "a")} == {1, 2}  # written as it goes
    trained = []
    run_meddled(
        detection_experiment, tmp_path / "a", settings, lambda e: trained.append(e.request["round"])
    )
    run_meddled(detection_experiment, tmp_path / "b", settings)
    assert set(trained) == {0, 3, 4}
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert without_times(metrics(tmp_path / "a")) == without_times(metrics(tmp_path / "b"))


@pytest.mark.parametrize("stop", [2, 4])
def test_a_damaged_newest_checkpoint_falls_back(detection_experiment, tmp_path, stop):
    with pytest.raises(Stop):
        run_meddled(detection_experiment, tmp_path / "a", STATEFUL, stop_in_round(stop))
    newest = max(tmp_path.glob("a/checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-4] + b"\1\2\3\4")
    folder = run_meddled(detection_experiment, tmp_path / "a", STATEFUL)
    run_meddled(detection_experiment, tmp_path / "b", STATEFUL)
    assert f"{newest} is damaged" in folder.log_file.read_text()
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_with_every_checkpoint_damaged_nothing_is_overwritten(detection_experiment, tmp_path):
    first = fedsilo.run(detection_experiment, tmp_path, in_process=True)
    for file in tmp_path.glob("checkpoints/*"):
        file.write_bytes(b"")
    with pytest.raises(RunFailed, match="every checkpoint"):
        fedsilo.run(detection_experiment, tmp_path, {"rounds": 3}, in_process=True)
    summary = RunFolder(tmp_path).summary()
    assert (summary["status"], summary["final"]) == ("failed", first.final)
    assert fedsilo.load_model(tmp_path).task.spec.classes == ("car", "person")


def test_more_rounds_extend_a_finished_run_on_its_stored_schedules(detection_experiment, tmp_path):
    run_meddled(detection_experiment, tmp_path / "a", STATEFUL | {"rounds": 2})
    extended = run_meddled(detection_experiment, tmp_path / "a", STATEFUL)
    run_meddled(detection_experiment, tmp_path / "b", STATEFUL | {"training.schedule-steps": 4})
    assert extended.summary()["rounds"] == 4
    assert read_toml(extended.experiment_file)["training"]["schedule-steps"] == 4
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training.learning-rate": 0.5}, "`training.learning-rate` is .* there, not 0.5"),
        ({"strategy": "fedprox"}, "`strategy` is fedavg there, not fedprox"),
        ({"resources.cpus-per-client": 2}, "`resources.cpus-per-client` is 1 there, not 2"),
        ({"rounds": 1}, "it has finished 2 `rounds`, more than 1"),
    ],
)
def test_other_settings_are_refused_by_name(detection_experiment, tmp_path, change, message):
    run_meddled(detection_experiment, tmp_path)
    with pytest.raises(UserError, match=message):
        run_meddled(detection_experiment, tmp_path, {"rounds": 3} | change)


def test_two_runs_cannot_write_to_one_folder(detection_experiment, tmp_path):
    refusals = []

    def intrude(exchange):
        if exchange.is_training("harbour", 2):
            with pytest.raises(UserError, match="another run is writing") as caught:
                run_meddled(detection_experiment, tmp_path)
            refusals.append(caught)

    assert run_meddled(detection_experiment, tmp_path, meddle=intrude).summary()["rounds"] == 2
    assert len(refusals) == 1


def peak_in_round_2(exchange):
    if exchange.fields.get("scores"):
        exchange.fields["scores"]["ap50"] = 90 if exchange.request["round"] == 2 else 10


def test_the_best_round_is_kept_beside_the_last(detection_experiment, tmp_path):
    settings = {"rounds": 6, "training.schedule-steps": 12}
    run_meddled(detection_experiment, tmp_path / "two", settings | {"rounds": 2})
    last = run_meddled(detection_experiment, tmp_path / "last", settings, peak_in_round_2)
    best = run_meddled(
        detection_experiment, tmp_path / "best", settings | {"export": "best"}, peak_in_round_2
    )
    assert last.checkpoints.rounds() == [2, 5, 6]
    assert (last.summary()["best_round"], last.summary()["model_round"]) == (2, 6)
    assert (best.summary()["model_round"], best.summary()["final"]["tunnel"]["ap50"]) == (2, 90)
    assert same_weights(best.path, tmp_path / "two")
    assert not same_weights(best.path, last.path)
    for one, other in (
        (last.path / "model-best", best.model),
        (best.path / "model-last", last.model),
    ):
        assert (one / "model.safetensors").read_bytes() == (
            other / "model.safetensors"
        ).read_bytes()
    assert "round 2" in json.loads((best.model / "config.json").read_text())["origin"]


def test_sites_that_share_a_worker_each_keep_their_own_state(detection_experiment, tmp_path):
    """Until the first mean, a site's state is the same whoever else uses the worker."""
    settings = STATEFUL | {"rounds": 1}
    other_data = {"sites.harbour.train": detection_experiment.parent / "scenes/tunnel/val.json"}
    states = []
    for name, changes in {"a": {}, "b": other_data}.items():
        run_meddled(detection_experiment, tmp_path / name, settings | changes)
        files = sorted(tmp_path.glob(f"{name}/sites/*/state/*/1-1.state"))
        states.append([unpack(Packet.load(file).buffer) for file in files])
    assert all(state["strategy"] for state in states[0])
    torch.testing.assert_close(states[0][1:], states[1][1:], rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(states[0][0], states[1][0], rtol=0, atol=0)


def test_a_users_copy_of_a_checkpoint_is_left_alone(detection_experiment, tmp_path):
    folder = run_meddled(detection_experiment, tmp_path, {"rounds": 1})
    (copy := folder.checkpoints.folder / "round-0001 copy.checkpoint").touch()
    assert run_meddled(detection_experiment, tmp_path).checkpoints.rounds() == [1, 2]
    assert copy.exists()


def test_the_initial_model_does_not_stay_in_memory(detection_experiment, tmp_path, monkeypatch):
    starts, alive, aggregate = [], [], FedAvg.aggregate

    def watching(self, state, updates):
        starts.append(weakref.ref(next(iter(state.model.values()))))
        alive.append([start() is not None for start in starts])
        return aggregate(self, state, updates)

    monkeypatch.setattr(FedAvg, "aggregate", watching)
    run_meddled(detection_experiment, tmp_path, {"strategy": "fedavg"})
    assert alive == [[True], [False, True]]


def test_checkpoints_and_site_states_are_bounded(detection_experiment, tmp_path):
    settings = STATEFUL | {"rounds": 12, "local-steps": 1}
    folder = run_meddled(detection_experiment, tmp_path, settings)
    assert len(folder.checkpoints.rounds()) <= 4  # two, and the best as of each
    states = sorted(path.stem for path in folder.sites.glob("tunnel/state/*/*"))
    assert states == ["10-1", "11-1", "12-1", "handshake", "own-model"]
