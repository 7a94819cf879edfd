"""Every strategy in whole runs of both tiny tasks."""

import functools
from pathlib import Path

import pytest

import fedsilo
from server_app.experiment_file import load_experiment
from server_app.run_folder import RunFolder
from simulation.simulate import simulate
from strategies.registry import BUILT_IN
from tests.support.small_runs import metrics, same_weights

EXAMPLE = f"{Path(__file__).parents[2]}/examples/custom_strategy/clipped_mean.py:ClippedMean"
EVERY = [pytest.param(name, id=name.rpartition(":")[2]) for name in [*BUILT_IN, EXAMPLE]]


def settings(strategy, **options):
    """With micro-batches, between which a strategy's own draws would show."""
    options = {"limit": 1e-3} if strategy == EXAMPLE else options
    return {"strategy": strategy, "strategy-options": options, "training.micro-batch": 1}


@pytest.fixture(scope="module")
def experiments(detection_experiment, captioning_experiment, tmp_path_factory):
    detection = tmp_path_factory.mktemp("detection") / "small-images.toml"
    small = "\n[model]\nshort-side = 32\nlong-side = 64\n"
    detection.write_text(detection_experiment.read_text() + small)
    return {"detection": detection, "captioning": captioning_experiment}


@pytest.fixture(scope="module")
def finished(experiments, tmp_path_factory):
    """The folder of a run in this process."""

    @functools.cache
    def run(task, strategy, **options):
        out = tmp_path_factory.mktemp("run")
        return fedsilo.run(
            experiments[task], out, settings(strategy, **options), in_process=True
        ).folder

    return run


@pytest.mark.parametrize("strategy", EVERY)
@pytest.mark.parametrize("task", ["detection", "captioning"])
def test_runs_on_each_task_that_it_accepts(finished, task, strategy):
    if (task, strategy) == ("captioning", "fedma"):
        with pytest.raises(fedsilo.UserError, match=r"cannot do captioning.*hidden layers"):
            finished(task, strategy)
        return
    run = finished(task, strategy)
    rows = [row for row in metrics(run) if row["site"] != "target"]
    assert [row["status"] for row in rows] == ["ok"] * 6
    assert sum(row["weight"] for row in rows) == pytest.approx(2)
    # From a shared start, FedMA finds every unit in its place.
    assert same_weights(run, finished(task, "fedavg")) == (strategy in ("fedavg", "fedma"))


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("fedprox", {"mu": 0}),
        ("fedavgm", {"momentum": 0}),
        ("scaffold", {"strength": 0}),
        ("feddg", {"strength": 0}),
        ("distill", {"steps": 0}),
        ("krum", {"keep": 3}),
        ("fada", {"attention": False, "alignment": 0, "disentanglement": 0}),
        # Every part runs, but too weakly to change a bit: none disturbs the task's own stream.
        ("fada", {"floor": 1, "alignment": 1e-60, "disentanglement": 1e-60}),
    ],
)
def test_neutral_settings_equal_fedavg(finished, strategy, options):
    assert same_weights(finished("detection", strategy, **options), finished("detection", "fedavg"))


@pytest.mark.parametrize("strategy", ["fada", "scaffold", "fedbn", "fedyogi", "fedsgd", "distill"])
def test_a_continued_run_equals_an_unbroken_one(finished, experiments, tmp_path, strategy):
    first_half = settings(strategy) | {"rounds": 1, "training.schedule-steps": 4}
    for part in (first_half, settings(strategy)):
        fedsilo.run(experiments["detection"], tmp_path, part, in_process=True)
    assert same_weights(tmp_path, finished("detection", strategy))


@pytest.mark.flower
def test_every_strategy_through_flower(finished, experiments, tmp_path):
    folders = {name: tmp_path / str(n) for n, name in enumerate([*BUILT_IN, EXAMPLE])}
    jobs = [
        (load_experiment(experiments["detection"], settings(name), out), RunFolder(out))
        for name, out in folders.items()
    ]
    assert simulate(jobs) == [None] * len(jobs)
    assert [
        n for n, out in folders.items() if not same_weights(out, finished("detection", n))
    ] == []
