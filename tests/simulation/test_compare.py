import csv
import sys
import tomllib

import pytest

import fedsilo
from fedsilo import cli
from fedsilo_core.errors import UserError
from models.detector.task import Detection
from server_app.experiment import Exchange
from server_app.experiment_file import parse_variation
from server_app.federation import Federation
from simulation.arms import design_arms
from simulation.baselines import design_baselines
from simulation.flower import Flower
from simulation.results import write_csv
from tests.support.small_runs import metrics, same_weights

QUICK = {"rounds": 1, "local-steps": 1, "report.samples": 0, "report.cross-site": False}
BROKEN = """
from fedsilo import Strategy

class Broken(Strategy):
    def aggregate(self, state, updates):
        raise ValueError("no good")
"""


def compare(experiment, vary, out, settings=None, seeds=1, **options):
    settings = QUICK | (settings or {})
    return fedsilo.compare(experiment, vary, out, settings, seeds=seeds, in_process=True, **options)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=fedavg, my rule.py:Rule", ["fedavg", "my rule.py:Rule"]),
        ("k=1,0.5,true,1e-3", [1, 0.5, True, 0.001]),
        ("k=[8,16],[[1, 2],[3]]", [[8, 16], [[1, 2], [3]]]),
        ('k="a,b",{x=1,y=2},c', ["a,b", {"x": 1, "y": 2}, "c"]),
    ],
)
def test_values_are_toml_or_plain_text(text, values):
    assert parse_variation(text) == ("k", values)


@pytest.mark.parametrize("text", ["k", "k=", "k=a,,b", "k=[1,2"])
def test_a_malformed_list_is_refused(text):
    with pytest.raises(UserError, match="expected KEY=A,B"):
        parse_variation(text)


def test_an_option_goes_to_the_arms_that_know_it(detection_experiment, tmp_path):
    vary = {"strategy": ["fedavg", "fedprox"], "strategy-options.mu": [0.1, 1.0]}
    arms = design_arms(detection_experiment, vary, {}, tmp_path)
    assert {arm.name: arm.experiment.strategy_options.get("mu") for arm in arms} == {
        "fedavg": None,
        "fedprox, mu=0.1": 0.1,
        "fedprox, mu=1.0": 1.0,
    }
    assert [b.name for b in design_baselines(arms)] == [
        "harbour alone", "highway alone", "tunnel alone", "pooled",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("vary", "settings", "message"),
    [
        ({"strategy": ["fedavg", "fedprax"]}, {}, "did you mean 'fedprox'"),
        (
            {"strategy": ["fedavg", "fedprox"]},
            {"strategy-options.nu": 1},
            "mean 'strategy-options.mu'",
        ),
        ({"strategy": ["fedavg", "fedavg"]}, {}, "same value twice"),
        ({"strategy": "fedavg"}, {}, "needs a list"),
        ({"seed": [1, 2]}, {}, "--seeds"),
        ({"rounds": [1, 2]}, {}, "both set and varied"),
        ({"classes": [["car"], ["car", "bus"]]}, {}, "no site has a training box"),
        ({"model.backbone": ["test_resnet", "no_such_net"]}, {}, "no_such_net"),
        ({"strategy": ["fedavg", "fedprox"]}, {"model.weights": __file__}, "test_compare.py"),
    ],
)
def test_every_arm_is_checked_before_any_trains(
    detection_experiment, tmp_path, vary, settings, message
):
    with pytest.raises(UserError, match=message):
        compare(detection_experiment, vary, tmp_path, settings)
    assert not (tmp_path / "runs").exists()


def test_a_folder_of_other_files_is_refused(detection_experiment, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(UserError, match="not a comparison's folder"):
        compare(detection_experiment, {}, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_arms_of_a_seed_share_the_start_and_the_batches(detection_experiment, tmp_path):
    """The first round's losses depend on the initial model, the images and their views."""
    vary = {"strategy": ["fedavg", "median"]}
    done = compare(detection_experiment, vary, tmp_path, {"local-steps": 2}, seeds=2)
    losses = {
        (row["strategy"], row["seed"]): [r.get("losses") for r in metrics(tmp_path / row["folder"])]
        for row in done.results
    }
    assert losses["fedavg", 0] == losses["median", 0] != losses["fedavg", 1] == losses["median", 1]


def test_a_rerun_goes_on_after_ctrl_c_and_trains_only_what_is_new(
    detection_experiment, tmp_path, monkeypatch, caplog
):
    run, trained = Federation.run, []

    def noting(self):
        trained.append((self.experiment.strategy, self.experiment.seed))
        if len(trained) == 2:
            raise KeyboardInterrupt
        run(self)

    monkeypatch.setattr(Federation, "run", noting)
    with pytest.raises(KeyboardInterrupt):
        compare(detection_experiment, {"strategy": ["fedavg"]}, tmp_path, seeds=2)
    assert [r["status"] for r in read_csv(tmp_path / "results.csv")] == ["completed", "unfinished"]
    assert f"--out {tmp_path}" in caplog.text
    done = compare(detection_experiment, {"strategy": ["median", "fedavg"]}, tmp_path, seeds=2)
    assert trained[2:] == [("median", 0), ("median", 1), ("fedavg", 1)]
    assert not done.failed
    with pytest.raises(UserError, match="other settings: `batch-size`"):
        compare(detection_experiment, {"strategy": ["fedavg"]}, tmp_path, {"batch-size": 1})


def test_an_arm_added_to_an_extended_comparison_trains_alike(detection_experiment, tmp_path):
    compare(detection_experiment, {"strategy": ["fedavg"]}, tmp_path)
    longer = {"rounds": 3, "strategy-options.mu": 0.0}
    done = compare(detection_experiment, {"strategy": ["fedavg", "fedprox"]}, tmp_path, longer)
    assert same_weights(*(tmp_path / row["folder"] for row in done.results))


def test_baselines_score_on_the_same_data(detection_experiment, tmp_path, monkeypatch):
    def which_data(self, model, samples, *, final=False):
        return {"ap50": float(sum(sample.boxes.sum() for sample in samples))}

    monkeypatch.setattr(Detection, "evaluate", which_data)
    labelled = tomllib.loads(detection_experiment.read_text())["target"]["test"]
    done = compare(detection_experiment, {}, tmp_path, {"target.train": labelled}, baselines=True)
    runs = {arm.name: arm.runs[0] for arm in done.ranking.arms}
    assert all(run.final == runs["fedavg"].final for run in runs.values())
    assert len({scores["ap50"] for scores in runs["fedavg"].final.values()}) == 4

    def training(name):
        experiment, rows = runs[name].experiment, runs[name].rows
        losses = {row["site"]: row["loss"] for row in rows if "loss" in row}
        return losses, experiment.local_steps, experiment.adaptation

    federated, _, adaptation = training("fedavg")
    assert training("tunnel alone") == ({"tunnel": federated["tunnel"]}, 1, adaptation)
    assert training("pooled")[1:] == (3, adaptation)
    assert training("oracle")[1:] == (3, "none")
    assert "images: pooled (24)\n" in runs["pooled"].folder.log_file.read_text()
    assert "images: oracle (4)\n" in runs["oracle"].folder.log_file.read_text()


def test_baselines_neither_mask_nor_round_their_updates(detection_experiment, tmp_path):
    vary = {"exchange": [{"masking": True}, {"bits": 8}]}
    baselines = design_baselines(design_arms(detection_experiment, vary, {}, tmp_path))
    assert [one.experiment.exchange for one in baselines] == [Exchange()] * 4


def test_a_demos_data_is_generated_once(tmp_path, detection_experiment, monkeypatch):
    written = []

    def write_demo(folder):
        written.append(folder)
        folder.rmdir()
        folder.symlink_to(detection_experiment.parent / "scenes")

    monkeypatch.setattr(Detection, "write_demo", staticmethod(write_demo))
    done = compare("demo-detection", {}, tmp_path, {"resources.cpus-per-client": 1}, seeds=2)
    assert len(written) == 1
    assert "The data is synthetic" in done.report.read_text()


def test_text_is_never_a_formula(tmp_path):
    write_csv(tmp_path / "t.csv", [{"=a": "@x", "b": " -1+1", "c": -1.5, "d": "x;=1"}])
    assert (tmp_path / "t.csv").read_text() == """"'=a","b","c","d"\n"'@x","' -1+1",-1.5,"x;=1"\n"""


@pytest.mark.flower
def test_one_start_of_ray_outlives_a_failed_arm(detection_experiment, tmp_path, monkeypatch, capfd):
    submit, starts = Flower.submit, []
    monkeypatch.setattr(Flower, "submit", lambda *args: starts.append(1) or submit(*args))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    (tmp_path / "rule.py").write_text(BROKEN)
    arguments = f"--vary strategy=rule.py:Broken,fedavg --seeds 1 --out out {detection_experiment}"
    monkeypatch.setattr(sys, "argv", ["fedsilo", "compare", *arguments.split(" ", 6)])
    with pytest.raises(SystemExit) as ending:
        cli.main()
    assert (ending.value.code, len(starts)) == (1, 1)

    broken, sound = read_csv(tmp_path / "out/results.csv")
    assert list(sound)[:3] == ["strategy", "seed", "status"]
    assert (broken["status"], sound["status"]) == ("failed", "completed")
    assert "no good" in broken["error"]
    [line] = (line for line in capfd.readouterr().out.splitlines() if "reference" in line)
    assert float(line.split()[2]) == pytest.approx(float(sound["target.ap50"]), abs=0.05)
    assert (tmp_path / "out" / sound["folder"] / "report.html").exists()
    alone = fedsilo.run(detection_experiment, tmp_path / "alone", in_process=True)
    assert same_weights(alone.folder, tmp_path / "out" / sound["folder"])
