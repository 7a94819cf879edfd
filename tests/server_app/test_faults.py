"""No bad update gets in, and a round needs its quorum."""

import errno
import json
import math
import os
import re
import shutil

import pytest
import torch

from client_app import local_loop
from client_app.messages import Fault, Reply
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.wire import Packet
from models.detector import learner
from server_app import deadlines
from server_app.experiment import Experiment
from simulation.progress import live_display
from tests.support.meddling import run_meddled
from tests.support.small_runs import metrics, same_weights, weights

BIAS = "region_head.logits.bias"
STATEFUL = {"strategy": "scaffold", "training.burn-in": 0}


def row(folder, site, number):
    return next(r for r in metrics(folder.path) if (r["site"], r["round"]) == (site, number))


def site_log(out, site):
    return (out / "sites" / site / "site.log").read_text()


def fail(exchange):
    return Reply(fault=Fault.INTERNAL).packet()


def on_training(spoil, site="harbour", round=None):
    return lambda exchange: spoil(exchange) if exchange.is_training(site, round) else None


def set_tensor(key, change):
    def spoil(exchange):
        model = exchange.tensors["model"]
        found = next(name for name in model if name.endswith(key))
        model[found] = change(model[found])

    return spoil


def set_field(**fields):
    return lambda exchange: exchange.fields.update(fields)


@pytest.fixture(scope="module")
def without_harbour(detection_experiment, tmp_path_factory):
    out = tmp_path_factory.mktemp("without")
    return run_meddled(detection_experiment, out, {"rounds": 1}, on_training(fail))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (set_tensor(BIAS, lambda t: t * math.nan), f"model/{BIAS} is not finite"),
        (set_tensor(BIAS, lambda t: t - math.inf), "is not finite"),
        (set_tensor(BIAS, lambda t: t.repeat(2)), "has shape [6], not [3]"),
        (set_tensor(BIAS, lambda t: t[:1]), "has shape [1], not [3]"),
        (set_tensor(BIAS, lambda t: t.half()), "is torch.float16, not torch.float32"),
        (set_tensor("running_var", lambda t: -t), "running_var is negative"),
        (set_tensor("num_batches_tracked", lambda t: t.double()), "not torch.int64"),
        (lambda e: e.tensors["model"].__delitem__(BIAS), f"model/{BIAS} is missing"),
        (lambda e: e.tensors.update(more={"x": torch.ones(1)}), "1 unexpected tensors"),
        (lambda e: e.tensors.clear(), "is missing"),
        (set_field(examples=10**12), "claims 1000000000000 examples, not 8"),
        (set_field(examples=0), "claims 0 examples"),
        (set_field(examples=-99), "malformed"),
        (set_field(round=7), "not to this exchange of round 1"),
        (set_field(site="tunnel"), "under another name"),
        (set_field(losses={"roi_box": math.nan}), "malformed"),
        (lambda e: Packet(json.dumps(e.fields), b"not tensors"), "malformed"),
    ],
)
def test_a_bad_reply_is_left_out_and_named(
    detection_experiment, without_harbour, tmp_path, spoil, cause
):
    folder = run_meddled(detection_experiment, tmp_path, {"rounds": 1}, on_training(spoil))
    assert same_weights(tmp_path, without_harbour.path)
    assert row(folder, "harbour", 1)["status"] == "left-out"
    assert cause in row(folder, "harbour", 1)["cause"]
    assert row(folder, "tunnel", 1)["weight"] == 0.5
    assert "round 1: harbour is left out" in folder.log_file.read_text()
    assert cause in (tmp_path / "report.html").read_text()


def test_a_nan_does_not_reach_a_robust_rule_either(detection_experiment, tmp_path):
    nan = on_training(set_tensor(BIAS, lambda t: t * math.nan), round=1)
    folder = run_meddled(detection_experiment, tmp_path, {"strategy": "median"}, nan)
    assert weights(tmp_path)[BIAS].isfinite().all()
    assert [row(folder, "harbour", n)["status"] for n in (1, 2)] == ["left-out", "ok"]


@pytest.mark.parametrize(
    ("failing", "spoil"),
    [
        (("harbour", "tunnel"), fail),
        (("harbour", "highway", "tunnel"), fail),
        (
            ("harbour", "highway", "tunnel"),
            lambda e: e.tensors.update(other=e.tensors.pop("model")),
        ),
    ],
    ids=["one site is left", "all raise", "all send wrong keys"],
)
def test_below_the_quorum_a_round_is_retried_and_then_fails_with_its_checkpoint_whole(
    detection_experiment, tmp_path, failing, spoil
):
    tries = []

    def meddle(exchange):
        if exchange.is_training(round=2) and exchange.site in failing:
            tries.append(exchange.site)
            return spoil(exchange)
        return None

    with pytest.raises(
        RunFailed, match=f"round 2 failed: {3 - len(failing)} of 3 sites.*and 2 must"
    ):
        run_meddled(detection_experiment, tmp_path / "a", STATEFUL, meddle)
    assert tries.count("harbour") == 3
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("failed", 1)
    assert not (tmp_path / "a/model").exists()
    for name in "ab":
        run_meddled(detection_experiment, tmp_path / name, STATEFUL)
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_a_retried_round_equals_one_that_went_well(detection_experiment, tmp_path):
    failures = ["harbour", "highway"]

    def meddle(exchange):
        if exchange.is_training(round=2) and exchange.site in failures:
            failures.remove(exchange.site)
            return fail(exchange)
        return None

    settings = STATEFUL | {"rounds": 3}
    run_meddled(detection_experiment, tmp_path / "a", settings, meddle)
    run_meddled(detection_experiment, tmp_path / "b", settings)
    assert not failures
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(("sites", "quorum"), [(1, 1), (2, 2), (3, 2), (4, 3), (20, 11)])
def test_the_default_quorum(sites, quorum):
    tables = {f"s{n}": {"train": "x"} for n in range(sites)}
    assert Experiment.parse({"task": "detection", "sites": tables}).quorum == quorum


def test_the_cap_holds_in_a_run_also_when_another_site_drops_out(detection_experiment, tmp_path):
    def meddle(exchange):
        if exchange.site == "harbour":
            exchange.fields.get("hello", {}).get("counts", {}).update(images=10**12)
            exchange.fields["examples"] = 10**12
        return fail(exchange) if exchange.is_training("tunnel", 2) else None

    settings = {"strategy-options.weighting": "examples"}
    folder = run_meddled(detection_experiment, tmp_path, settings, meddle)
    assert [row(folder, "harbour", n)["weight"] for n in (1, 2)] == pytest.approx([1 / 2, 2 / 3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda hello: hello["counts"].update(images=0), "it has no training images"),
        (lambda hello: hello["digests"].update(code="0"), "its code digest differs"),
        (lambda hello: hello["digests"].update(tokenizer="0"), "its tokenizer digest differs"),
    ],
)
def test_the_handshake_names_a_site_that_cannot_take_part(
    detection_experiment, tmp_path, change, message
):
    def meddle(exchange):
        if exchange.site == "tunnel":
            change(exchange.fields["hello"])

    with pytest.raises(UserError, match=f"site tunnel: {message}"):
        run_meddled(detection_experiment, tmp_path, meddle=meddle)
    assert not (tmp_path / "checkpoints").exists()


def test_sites_without_data_stop_the_run_with_no_checkpoint(detection_experiment, tmp_path):
    empty = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "car"}]}
    (tmp_path / "empty.json").write_text(json.dumps(empty))
    names = ("harbour", "highway", "tunnel")
    settings = {f"sites.{name}.train": tmp_path / "empty.json" for name in names}
    with pytest.raises(UserError, match="holds no images") as caught:
        run_meddled(detection_experiment, tmp_path / "run", settings)
    assert all(f"site {name}: " in str(caught.value) for name in names)
    assert "empty.json" not in (tmp_path / "run/summary.json").read_text()
    assert not (tmp_path / "run/checkpoints").exists()


def test_a_hung_site_costs_one_deadline_and_rejoins_with_its_accepted_state(
    detection_experiment, tmp_path
):
    seen, now = [], {"round": 0, "hung": False}

    def is_silent(site, request):
        now["round"] = max(now["round"], request["round"])
        now["hung"] |= (site, request["round"]) == ("tunnel", 2)
        if site == "tunnel" and now["hung"] and now["round"] < 4:
            seen.append((request["verb"], request["round"]))
            return True
        return False

    accepted = {}

    def note(exchange):
        if exchange.is_training("tunnel"):
            accepted[exchange.request["round"]] = exchange.request.get("accepted")

    settings = STATEFUL | {"rounds": 5, "faults.deadline": 1.5}
    folder = run_meddled(detection_experiment, tmp_path, settings, note, is_silent)
    causes = [row(folder, "tunnel", n).get("cause") for n in range(1, 6)]
    assert causes == [None, "it did not reply within 1.5 s", *["it has not come back"] * 2, None]
    assert set(seen) == {("train", 2), ("hello", 0)}
    assert seen.count(("hello", 0)) < 10  # looked for, never waited for
    assert accepted == {1: None, 5: "1-1"}


def test_a_site_that_never_answers_fails_the_run_in_bounded_time(detection_experiment, tmp_path):
    settings = {"faults.deadline": 0.05, "faults.quorum": 3}
    gone = set()

    def is_silent(site, request):
        gone.update([site] * ((site, request["round"]) == ("tunnel", 1)))
        return site in gone

    with pytest.raises(RunFailed, match="tunnel: it has not come back"):
        run_meddled(detection_experiment, tmp_path, settings, is_silent=is_silent)


def test_default_deadlines_spare_a_slow_first_round_and_then_follow_the_times_seen():
    waits = deadlines.Deadlines(None, images_a_round=48_000)
    assert waits.allow("a", "train") > 5 * 24 * 3600
    waits.record("train", 1000)
    assert waits.allow("a", "train") == 10_000
    assert waits.allow("late", "train") > 5 * 24 * 3600
    assert waits.allow("late", "train") == 10_000


def test_a_site_that_comes_back_without_its_state_starts_afresh(detection_experiment, tmp_path):
    def wipe(exchange):
        asked = exchange.request
        if (asked["verb"], asked["round"], exchange.site) == ("evaluate", 1, "tunnel"):
            for file in tmp_path.glob("sites/tunnel/state/*/1-*"):
                file.unlink()

    folder = run_meddled(detection_experiment, tmp_path, STATEFUL | {"rounds": 3}, wipe)
    assert "state-lost" in row(folder, "tunnel", 2)["cause"]
    assert row(folder, "tunnel", 3)["status"] == "ok"


def test_a_non_finite_loss_names_its_term_and_step_and_spoils_nothing(
    detection_experiment, tmp_path, monkeypatch
):
    settings = STATEFUL | {"rounds": 3}
    run_meddled(detection_experiment, tmp_path / "a", settings, on_training(fail, round=2))
    calls, real = [], learner.teacher_losses

    def poisoned(*arguments):
        calls.append(losses := real(*arguments))
        return losses | {"roi_box": losses["roi_box"] * math.nan} if len(calls) == 7 else losses

    monkeypatch.setattr(learner, "teacher_losses", poisoned)  # the 7th is harbour's third step
    folder = run_meddled(detection_experiment, tmp_path / "b", settings)
    assert "the loss 'target_roi_box' is nan at step 3" in site_log(folder.path, "harbour")
    assert row(folder, "harbour", 2)["cause"] == "it reported the error 'non-finite'"
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_out_of_memory_names_the_setting_and_that_setting_may_change(
    detection_experiment, tmp_path, monkeypatch
):
    real = learner.DetectorLearner.forward

    def greedy(self, batch, step):
        if step >= 2 and len(batch.images) > 1:
            torch.empty(2**50)
        return real(self, batch, step)

    monkeypatch.setattr(learner.DetectorLearner, "forward", greedy)
    with pytest.raises(RunFailed, match=r"'out-of-memory', so lower `training\.micro-batch`"):
        run_meddled(detection_experiment, tmp_path)
    folder = run_meddled(detection_experiment, tmp_path, {"training.micro-batch": 1})
    assert folder.summary()["status"] == "completed"
    assert "continuing after round 1" in folder.log_file.read_text()


@pytest.mark.parametrize("full_at", ["round-0002.checkpoint", "2-1.state", "model.safetensors"])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(
    detection_experiment, tmp_path, monkeypatch, full_at
):
    def fsync(descriptor):
        if list(tmp_path.rglob(f"{full_at}.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(RunFailed, match=r"disk.*full") as caught:
            run_meddled(detection_experiment, tmp_path / "a", STATEFUL)
    said = site_log(tmp_path / "a", "tunnel") if "state" in full_at else str(caught.value)
    assert re.search(f"the disk is full: cannot write .*{full_at}", said)
    assert not list(tmp_path.rglob("*.partial"))
    folder = run_meddled(detection_experiment, tmp_path / "a", STATEFUL)
    run_meddled(detection_experiment, tmp_path / "b", STATEFUL)
    assert "continuing after round" in folder.log_file.read_text()
    assert same_weights(tmp_path / "a", tmp_path / "b")


def test_only_a_code_leaves_a_failing_site(detection_experiment, tmp_path, monkeypatch, capsys):
    scenes = tmp_path / "Jane Doe"
    shutil.copytree(detection_experiment.parent / "scenes/harbour", scenes)
    document = json.loads((scenes / "train.json").read_text())
    document["annotations"][0]["bbox"][2] = 0
    (scenes / "train.json").write_text(json.dumps(document))
    real, sent = local_loop.batches, []

    def leaky(work, site, *arguments):
        if site == "harbour":
            raise KeyError("Jane Doe, born 1970")
        return real(work, site, *arguments)

    monkeypatch.setattr(local_loop, "batches", leaky)
    settings = {"sites.harbour.train": scenes / "train.json"}
    with live_display():
        folder = run_meddled(detection_experiment, tmp_path / "run", settings, sent.append)
    assert "Jane" not in repr([(e.request, e.fields, list(e.tensors)) for e in sent])
    for file in (folder.metrics_file, folder.log_file, folder.summary_file):
        assert "Jane" not in file.read_text()
    assert "born 1970" not in folder.report_file.read_text()
    assert row(folder, "harbour", 1)["cause"] == "it reported the error 'internal'"
    assert "Traceback" in site_log(folder.path, "harbour")
    terminal = capsys.readouterr().err  # a simulation has one owner, who is told
    assert "KeyError: 'Jane Doe, born 1970'" in terminal
    assert "is flat, inverted or outside the image" in terminal


def test_an_image_that_fails_to_decode_later_costs_no_round(detection_experiment, tmp_path):
    shutil.copytree(detection_experiment.parent / "scenes", scenes := tmp_path / "scenes")

    def damage_once_indexed(exchange):
        if (exchange.request["verb"], exchange.site) == ("hello", "tunnel"):
            for name in ("tunnel/train", "target/unlabelled", "target/test"):
                (scenes / name / "001.png").write_bytes(b"no longer an image")

    settings = STATEFUL | {"rounds": 1, "local-steps": 4, "report.samples": 0}
    for key in ("sites.tunnel.train", "target.test"):
        settings[key] = scenes / f"{key.removeprefix('sites.').replace('.', '/')}.json"
    settings["target.unlabelled"] = scenes / "target/unlabelled"
    folder = run_meddled(detection_experiment, tmp_path / "run", settings, damage_once_indexed)
    assert {r["status"] for r in metrics(folder.path)} == {"ok"}
    assert "train/001.png: not a readable image" in site_log(folder.path, "tunnel")
    assert "unlabelled/001.png: not a readable image" in site_log(folder.path, "harbour")
    assert "the target gave no scores" in folder.log_file.read_text()


def test_the_wait_for_a_hung_site_does_not_lengthen_later_deadlines(
    detection_experiment, tmp_path, monkeypatch
):
    recorded = []
    monkeypatch.setattr(deadlines.Deadlines, "record", lambda _, verb, __: recorded.append(verb))
    settings = {"rounds": 1, "faults.deadline": 0.05}

    def is_silent(site, request):
        return (site, request["verb"]) == ("highway", "train")

    run_meddled(detection_experiment, tmp_path, settings, is_silent=is_silent)
    assert recorded.count("train") == 1  # harbour's, which was read before the wait
