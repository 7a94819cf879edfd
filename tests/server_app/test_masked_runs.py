"""Secure aggregation and compression in whole runs, with honest and dishonest servers."""

import shutil
from pathlib import Path

import pytest
import torch

import fedsilo
from fedsilo import RunFailed, UserError
from fedsilo_core.files import read_json, read_toml, write_json
from tests.support.deployments import Kits
from tests.support.meddling import run_meddled
from tests.support.small_runs import largest_difference, metrics, same_weights

EXAMPLE = Path(__file__).parents[2] / "examples/custom_strategy/clipped_mean.py"
QUICK = {"adaptation": "none", "report.samples": 0, "report.cross-site": False}
REWEIGHED = """
from fedsilo import Strategy, WeightedMean

class Rule(Strategy):
    def aggregate(self, state, updates):
        mean = WeightedMean()
        for update in updates:
            mean.add(update.site, update.model, {weight})
        return state.next(mean.result())
"""
IMPATIENT = QUICK | {"faults.deadline": 0.01, "faults.retries": 0}


@pytest.fixture
def four_kits(hospital_experiment, tmp_path):
    sites = read_toml(hospital_experiment)["sites"]
    file = Path(shutil.copy(hospital_experiment, tmp_path))
    with file.open("a") as experiment:
        experiment.write(f'[sites.yard]\ntrain = "{sites["tunnel"]["val"]}"\n')
    kits = Kits(file, tmp_path / "kits")
    kits.edit({"policy": {"min-patients": 4}})  # the images of a round, so that losses leave
    return kits


@pytest.mark.parametrize(
    ("task", "strategy"),
    [("detection", s) for s in ("fedavg", "scaffold", "fedbn")] + [("captioning", "fedavgm")],
)
def test_a_masked_round_equals_a_plain_one(request, tmp_path, task, strategy):
    file = request.getfixturevalue(f"{task}_experiment")
    settings = QUICK | {"rounds": 1, "strategy": strategy}
    if strategy == "fedbn":  # statistics that are estimated from the sum would magnify its rounding
        settings["strategy-options.target-images"] = 0
    run_meddled(file, tmp_path / "plain", settings)
    run_meddled(file, tmp_path / "masked", settings | {"exchange.masking": True})
    assert 0 < largest_difference(tmp_path / "plain", tmp_path / "masked") < 1e-5
    plain, masked = (
        [row.get("weight") for row in metrics(tmp_path / n)] for n in ("plain", "masked")
    )
    assert masked == pytest.approx(plain)


def test_a_deployment_masks_by_default_with_keys_that_no_seed_decides(kits, tmp_path):
    seen = []
    for name in ("first", "second"):
        folder = kits.run(tmp_path / name, QUICK, meddle=seen.append)
    sent = [e.tensors for e in seen if e.tensors and e.site == "harbour"]
    assert [set(tensors) for tensors in sent] == [{"masked"}] * 2
    assert not torch.equal(*(tensors["masked"]["narrow"] for tensors in sent))
    assert folder.summary()["masked"]
    assert same_weights(tmp_path / "first", tmp_path / "second")  # the same sum tells nothing new


def test_a_member_lost_from_the_cohort_has_the_round_trained_anew(four_kits, tmp_path, caplog):
    lost = []

    def is_silent(site, request):
        lost.extend([site] * (site == "yard" and request["verb"] == "mask"))
        return site in lost

    settings = IMPATIENT | {"faults.retries": 1}
    four_kits.run(tmp_path / "run", settings, is_silent=is_silent)
    entries = [entry for entry in four_kits.ledger("harbour") if entry["round"] == 1]
    first, second = (entry for entry in entries if entry["kind"] == "offer")
    assert "note" not in first
    assert "fresh randomness" in second["note"]
    assert first["fields"]["losses"] != second["fields"]["losses"]
    assert [len(entry["cohort"]) for entry in entries if "cohort" in entry] == [4, 3]
    assert "trained anew" in (tmp_path / "run/run.log").read_text()


def test_a_site_that_fails_to_train_is_left_out_before_the_cohort_is_fixed(four_kits, tmp_path):
    def is_silent(site, request):
        return site == "yard" and request["verb"] != "hello"

    four_kits.run(tmp_path / "run", IMPATIENT, is_silent=is_silent)
    [masking] = [entry for entry in four_kits.ledger("harbour") if "cohort" in entry]
    assert masking["cohort"] == ["harbour", "highway", "tunnel"]


@pytest.mark.parametrize("announced", [True, False])
def test_a_later_run_on_fewer_sites_never_gets_the_same_updates(four_kits, tmp_path, announced):
    """Or the difference of the two sums would be the missing site's update."""
    four_kits.run(tmp_path / "all", QUICK)
    if announced:
        four_kits.run(tmp_path / "fewer", QUICK | {"trainers": ["harbour", "highway", "tunnel"]})
    else:
        four_kits.run(tmp_path / "fewer", IMPATIENT, is_silent=lambda site, _: site == "yard")
    ledger = four_kits.ledger("harbour")
    released = [ledger[n - 1] for n, e in enumerate(ledger) if e["kind"] == "masked-update"]
    assert ["note" in offer for offer in released] == [False, True]
    assert released[0]["fields"]["losses"] != released[1]["fields"]["losses"]
    assert four_kits.kinds("harbour").count("offer") == (2 if announced else 3)


def test_a_spent_seed_costs_one_round_of_training_not_one_a_round(kits, tmp_path):
    kits.run(tmp_path / "before", QUICK | {"rounds": 2})
    site = read_toml(kits.path / "tunnel/site.toml")
    shutil.copytree(Path(site["train"]["path"]).parent, tmp_path / "data")
    labels = read_json(file := tmp_path / "data/train.json")
    labels["images"].append(labels["images"][0] | {"id": 999, "file_name": "new.png"})
    shutil.copy(
        next(kits.experiment.parent.glob("scenes/harbour/**/*.png")), tmp_path / "data/new.png"
    )
    write_json(file, labels)
    kits.edit({"train": {"path": str(file)}}, "tunnel")
    kits.run(tmp_path / "after", QUICK | {"rounds": 2})
    assert kits.kinds("harbour").count("offer") == 2 + 3


def test_a_cohort_is_not_masked_twice_with_one_members_state_changed(kits, tmp_path):
    """With SCAFFOLD, the difference of the two sums would be that member's variate."""

    def withhold_a_state(site, request):
        request["accepted"] = None if site == "tunnel" else request.get("accepted")

    settings = QUICK | {"rounds": 2, "strategy": "scaffold"}
    kits.run(tmp_path / "honest", settings)
    kits.run(tmp_path / "forged", settings, forge=withhold_a_state)
    fresh = [bool(row.get("fresh_randomness")) for row in metrics(tmp_path / "forged")]
    assert fresh == [False] * 4 + [True] * 3 + [False]  # the target has the fourth row


def keep_two(site, request):
    request["cohort"] = [o for o in request["cohort"] if o["site"] in (site, "tunnel")]


def repeat_one(site, request):
    request["cohort"] = [o for o in request["cohort"] if o["site"] == site] * 3


def swap_keys(site, request):
    for offer in request["cohort"]:
        offer["mask-key"] = offer["mask-key"] if offer["site"] == site else "09" + "00" * 31


def invent_sites(site, request):
    for offer in request["cohort"]:
        offer["site"] += "2" * (offer["site"] != site)


def idle_the_others(site, request):
    if request["verb"] == "hello" and site != "harbour":
        request["job"]["spec"]["training"]["learning-rate"] = 1e-30


@pytest.mark.parametrize(
    ("forge", "words"),
    [
        (keep_two, "min-cohort"),
        (repeat_one, "not sound"),
        (swap_keys, "not sound"),
        (invent_sites, "lacks a key"),
        (idle_the_others, "not sound"),
    ],
)
def test_a_site_masks_for_no_cohort_that_could_expose_it(kits, tmp_path, forge, words):
    with pytest.raises(RunFailed, match=words):
        kits.run(tmp_path / "run", QUICK | {"faults.retries": 0}, forge=forge)
    assert "masked-update" not in kits.kinds("harbour")


def test_a_spoilt_sum_never_becomes_the_model(kits, tmp_path):
    def spoil(exchange):
        if exchange.request["verb"] == "mask" and exchange.site == "tunnel":
            exchange.tensors["masked"]["narrow"] += 1

    with pytest.raises(RunFailed, match="do not cancel"):
        kits.run(tmp_path / "run", QUICK | {"faults.retries": 0}, meddle=spoil)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"exchange.bits": 8}, "cannot be masked"),
        ({"exchange.masking": True, "strategy": "median"}, "by itself"),
        ({"exchange.masking": True, "trainers": ["harbour", "tunnel"]}, "3 sites, not 2"),
    ],
)
def test_what_cannot_be_masked_is_refused_before_anything_is_sent(kits, tmp_path, settings, words):
    with pytest.raises(UserError, match=words):
        kits.load(tmp_path / "run", settings)


def test_a_custom_rule_that_looks_at_single_updates_is_never_given_their_mean(kits, tmp_path):
    with pytest.raises(UserError, match='adds "update" to `payloads`'):
        kits.run(tmp_path / "run", QUICK | {"strategy": f"{EXAMPLE}:ClippedMean"})


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        ("sum(update.losses.values())", "`payloads`"),
        ("1.0 if update.site == 'tunnel' else update.weight", "`payloads`"),
        ("1.0 if state.round == 3 else update.weight", "`payloads`"),
        ("1.0 if state.round == 2 else update.weight", "in round 2"),
    ],
)
def test_nor_is_one_that_weighs_them_itself_in_any_round(kits, tmp_path, weight, words):
    (tmp_path / "rule.py").write_text(REWEIGHED.format(weight=weight))
    with pytest.raises(UserError, match=words):
        kits.run(tmp_path / "run", QUICK | {"rounds": 3, "strategy": f"{tmp_path}/rule.py:Rule"})


def test_eight_bits_take_a_third_of_the_bytes_and_resume(detection_experiment, tmp_path):
    def run(name, **settings):
        schedule = {"training.schedule-steps": 4}
        fedsilo.run(
            detection_experiment, tmp_path / name, QUICK | schedule | settings, in_process=True
        )
        return metrics(tmp_path / name)[0]["bytes_up"]

    eight = {"exchange.bits": 8}
    assert run("small", **eight) < run("whole") / 3
    assert 0 < largest_difference(tmp_path / "small", tmp_path / "whole") < 0.1
    run("resumed", rounds=1, **eight)
    run("resumed", **eight)
    assert same_weights(tmp_path / "small", tmp_path / "resumed")
