"""A deployed site's own file decides what runs and what leaves, whatever the server sends."""

import shutil
import socket

import pytest

import fedsilo
from client_app import answers, ledger
from fedsilo import RunFailed, UserError
from fedsilo_core.digest import full_digest
from fedsilo_core.files import read_toml
from fedsilo_core.wire import Packet
from tests.support.small_runs import metrics, same_weights, weights

QUICK = {"adaptation": "none", "report.samples": 0, "faults.retries": 0}
RULE = """
from fedsilo import SiteHalf, Strategy, WeightedMean

class Halfway(Strategy):
    class Options(Strategy.Options):
        share: float = 0.5

    def aggregate(self, state, updates):
        mean = WeightedMean()
        for update in updates:
            mean.add(update.site, update.model, update.weight)
        mean.add("before", state.model, self.options.share)
        return state.next(mean.result())

class OwnHalf(Halfway):
    class Site(SiteHalf):
        pass
"""


@pytest.mark.parametrize(
    ("policy", "settings", "line"),
    [
        ({}, {"strategy": "fada"}, '"update" to `payloads`'),
        ({}, {"strategy": "median"}, '"update" to `payloads`'),
        ({}, {"exchange.masking": False}, '"update" to `payloads`'),
        ({}, {"report.cross-site": True}, '"own-model" to `payloads`'),
        ({"payloads": ["update"]}, {}, '"masked-update" to `payloads`'),
        ({"tasks": ["captioning"]}, {}, "`tasks`"),
        ({"strategies": ["fedprox"]}, {}, "`strategies`"),
        ({"min-patients": 11}, {}, "`min-patients`"),
        ({"min-cohort": 4}, {}, "`min-cohort`"),
    ],
)
def test_a_refusal_comes_before_training_and_names_the_line(kits, tmp_path, policy, settings, line):
    kits.edit({"policy": policy}, "tunnel")
    with pytest.raises(UserError, match=f"site tunnel: it refuses: .*{line}"):
        kits.run(tmp_path / "run", QUICK | settings)
    assert set(kits.kinds("tunnel")) == {"fault"}


def test_a_file_without_a_policy_has_the_strict_one(kits, tmp_path):
    file = kits.path / "tunnel/site.toml"
    file.write_text(file.read_text().partition("[policy]")[0])
    with pytest.raises(UserError, match=r"tunnel.*unmasked"):
        kits.run(tmp_path / "run", QUICK | {"strategy": "median"})


def test_single_updates_leave_where_every_policy_allows_them(kits, tmp_path):
    kits.allow("update", "own-model")
    settings = QUICK | {"strategy": "median", "report.cross-site": True, "rounds": 1}
    assert kits.run(tmp_path / "real", settings).summary()["cross_site"].keys() == set(kits.sites)
    fedsilo.run(kits.experiment, tmp_path / "simulated", settings, in_process=True)
    assert same_weights(tmp_path / "real", tmp_path / "simulated")
    assert {"update", "own-model"} < set(kits.kinds("tunnel"))


def test_a_model_that_the_job_did_not_announce_is_stopped_on_its_way_out(kits, tmp_path):
    def ask_for_the_model(site, request):
        request["keep-model"] = True
        request["verb"] = request["verb"].replace("evaluate", "own-model")

    seen = []
    kits.run(tmp_path / "run", QUICK, forge=ask_for_the_model, meddle=seen.append)
    assert {group for exchange in seen for group in exchange.tensors} == {"masked"}
    assert "own-model" in {exchange.fields.get("refusal") for exchange in seen}


def test_metrics_stay_where_they_are_not_allowed_or_are_of_too_few(kits, tmp_path):
    kits.edit({"policy": {"payloads": ["masked-update"]}}, "harbour")
    few = kits.path / "few"
    shutil.copytree(kits.experiment.parent / "scenes/target", few)  # four images
    kits.edit({"val": {"path": str(few / "test.json")}}, "highway")
    kits.run(tmp_path / "few-steps", QUICK)
    assert not any("losses" in row for row in metrics(tmp_path / "few-steps"))
    kits.run(tmp_path / "run", QUICK | {"local-steps": 5})
    rows = {row["site"]: row.keys() & {"losses", "scores"} for row in metrics(tmp_path / "run")}
    assert [rows[site] for site in kits.sites] == [set(), {"losses"}, {"losses", "scores"}]
    assert ["metrics" in kits.kinds(site) for site in kits.sites] == [False, False, True]


def test_a_deployed_site_sends_no_scores_on_a_target_of_its_own(kits, tmp_path):
    """As it would from a simulated site's file, and of four images, below `min-patients`."""
    kits.edit({"target-test": str(kits.experiment.parent / "scenes/target/test.json")})
    kits.run(tmp_path / "run", QUICK)
    assert not any(entry["fields"]["on-target"] for entry in kits.ledger("tunnel"))


@pytest.mark.parametrize("moment", ["before", "during"])
def test_an_edit_counts_within_a_run_and_within_a_round(kits, tmp_path, monkeypatch, moment):
    trained, train_round = [], answers.train_round

    def forbid(when):
        if when == moment:
            kits.edit({"policy": {"payloads": ["metrics"]}}, "tunnel")

    def train(work, learner, half, site, *others):
        trained.append(site)
        forbid("during" if site == "tunnel" else "before")
        return train_round(work, learner, half, site, *others)

    monkeypatch.setattr(answers, "train_round", train)
    kits.allow("update")
    kits.run(tmp_path / "run", QUICK | {"exchange.masking": False})
    assert ("tunnel" in trained) == (moment == "during")
    assert set(kits.kinds("tunnel")) == {"counts", "fault"}


def test_the_ledger_has_every_message_and_the_site_has_the_final_model(kits, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)  # a site downloads nothing
    seen = []
    kits.run(tmp_path / "run", QUICK, meddle=seen.append)
    sent = [Packet.of(e.fields, e.tensors) for e in seen if e.site == "tunnel"]
    entries = kits.ledger("tunnel")
    assert kits.kinds("tunnel") == ["counts", "offer", "masked-update", "metrics", "receipt"]
    assert [(e["bytes"], e["digest"]) for e in entries] == [
        (len(packet), full_digest(packet.header, packet.buffer)) for packet in sent
    ]
    [row] = [row for row in metrics(tmp_path / "run") if row["site"] == "tunnel"]
    assert (entries[3]["round"], entries[3]["fields"]["scores"]) == (1, row["scores"])
    copy = kits.path / "tunnel/models" / entries[0]["run"]
    for key, tensor in fedsilo.load_model(copy).network.state_dict().items():
        assert tensor.equal(weights(tmp_path / "run")[key])


def test_nothing_leaves_that_the_ledger_cannot_record(kits, tmp_path):
    (kits.path / "tunnel" / ledger.LEDGER).mkdir()
    seen = []
    with pytest.raises(RunFailed):
        kits.run(tmp_path / "run", QUICK, meddle=seen.append)
    assert all(exchange.fields["fault"] for exchange in seen if exchange.site == "tunnel")


def test_a_site_that_missed_the_final_model_gets_it_when_the_run_is_repeated(kits, tmp_path):
    def is_silent(site, request):
        return (site, request["verb"]) == ("tunnel", "deliver")

    settings = QUICK | {"faults.deadline": 0.01}
    assert kits.run(tmp_path / "run", settings, is_silent=is_silent).summary()["undelivered"]
    assert not kits.run(tmp_path / "run", settings).summary()["undelivered"]
    assert len([*kits.path.glob("tunnel/models/*/model.safetensors")]) == 1
    assert kits.kinds("tunnel").count("offer") == 1


def test_the_target_must_be_the_servers_if_the_site_uses_it(kits, tmp_path):
    other = shutil.copytree(
        read_toml(kits.path / "tunnel/site.toml")["target"]["path"], tmp_path / "t"
    )
    kits.edit({"target": str(other)}, "tunnel")
    teacher = QUICK | {"adaptation": "probabilistic-teacher"}
    kits.run(tmp_path / "copy", teacher)
    min(other.iterdir()).unlink()
    with pytest.raises(UserError, match=r"tunnel.*`target`"):
        kits.run(tmp_path / "other", teacher)


def test_a_rule_with_only_a_server_half_needs_nothing_from_the_sites(kits, tmp_path):
    (tmp_path / "rule.py").write_text(RULE)
    settings = QUICK | {"strategy": f"{tmp_path}/rule.py:Halfway", "strategy-options.share": 0.25}
    seen = []
    assert kits.run(tmp_path / "run", settings, meddle=seen.append).summary()["masked"]
    assert str(tmp_path) not in str([exchange.request for exchange in seen])


def test_a_custom_site_half_runs_only_as_the_sites_own_listed_copy(kits, tmp_path):
    (tmp_path / "rule.py").write_text(RULE)
    settings = QUICK | {"strategy": f"{tmp_path}/rule.py:OwnHalf"}
    with pytest.raises(UserError, match="`custom-strategies`"):
        kits.run(tmp_path / "run", settings)
    kits.edit({"policy": {"custom-strategies": ["mine.py:OwnHalf"]}})
    for site in kits.sites:
        (kits.path / site / "mine.py").write_text(RULE + "edited = 1" * (site == "tunnel"))
    with pytest.raises(UserError, match=r"^site tunnel.*`custom-strategies`"):
        kits.run(tmp_path / "run", settings)
    (kits.path / "tunnel/mine.py").write_text(RULE)
    assert kits.run(tmp_path / "run", settings).summary()["status"] == "completed"


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["strategy"], "{folder}/planted.py:Rule"),
        (["strategy"], "planted:Rule"),
        (["spec", "task"], "planted"),
        (["spec", "model", "weights"], "{folder}/planted.py"),
        (["spec", "model", "backbone"], "local-dir:{folder}"),
        (["spec", "model", "backbone"], "hf-hub:timm/resnet18.a1_in1k"),
        (["spec", "assets", "../../planted.txt"], "text"),
    ],
)
def test_no_message_makes_a_site_import_fetch_or_open(kits, tmp_path, monkeypatch, keys, value):
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", None)

    def forge(site, request):
        table = request["job"]
        for key in keys[:-1]:
            table = table[key]
        table[keys[-1]] = value.format(folder=tmp_path)

    with pytest.raises(UserError):
        kits.run(tmp_path / "run", QUICK, forge=forge)
    assert set(kits.kinds("tunnel")) == {"fault"}
    assert not (tmp_path / "ran").exists()
