import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedsilo
from models.detector.task import Detection
from server_app import federation
from server_app.experiment_file import load_experiment
from tests.support.small_runs import metrics, same_weights

SITES = ["harbour", "highway", "tunnel"]
SLOW_TEACHER = {"training.teacher-span": 1.0}
EVERYTHING = SLOW_TEACHER | {"report.local-models": True, "report.tensorboard": True}


@pytest.fixture(scope="module")
def fingerprints():
    """Barely trained models all score 0, so scores also say which weights met which images."""
    evaluate = Detection.evaluate

    def telling(self, model, samples, *, final=False):
        weights = sum(float(p.detach().double().abs().sum()) for p in model.parameters())
        data = float(sum(sample.boxes.sum() for sample in samples))
        return evaluate(self, model, samples, final=final) | {"weights": weights, "data": data}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Detection, "evaluate", telling)
        yield


@pytest.fixture(scope="module")
def scored(fingerprints, detection_experiment, tmp_path_factory):
    out = tmp_path_factory.mktemp("scored")
    return fedsilo.run(detection_experiment, out, EVERYTHING, in_process=True)


def test_scoring_leaves_the_trained_weights_alone(scored, detection_experiment, tmp_path):
    nothing = SLOW_TEACHER | {"report.cross-site": False, "report.samples": 0}
    plain = fedsilo.run(detection_experiment, tmp_path, nothing, in_process=True)
    assert same_weights(plain.folder, scored.folder)
    assert plain.summary["cross_site"] == {}
    assert not any("on_target" in row for row in metrics(plain.folder))
    page = (plain.folder / "report.html").read_text()
    assert "report.local-models=true" in page
    assert "<img" not in page


def test_students_are_scored_on_the_target_and_teachers_once_they_exist(scored):
    rows = [row for row in metrics(scored.folder) if row["site"] == "tunnel"]
    assert [set(row["on_target"]) for row in rows] == [{"student"}, {"student", "teacher"}]
    models = [*rows[-1]["on_target"].values(), scored.final["target"]]
    assert len({scores["weights"] for scores in models}) == 3
    assert len({scores["data"] for scores in models}) == 1


def test_each_sites_last_model_meets_every_sites_data(scored):
    grid = scored.summary["cross_site"]
    students = {r["site"]: r["on_target"]["student"] for r in metrics(scored.folder)[-4:-1]}
    assert list(grid) == SITES
    for owner, row in grid.items():
        assert list(row) == [*SITES, "target"]
        for place, scores in row.items():
            assert scores["weights"] == students[owner]["weights"]
            assert scores["data"] == scored.final[place]["data"]


def test_a_run_stopped_after_its_last_round_still_scores_across_sites(
    scored, detection_experiment, tmp_path, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(federation, "score_across_sites", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fedsilo.run(detection_experiment, tmp_path, EVERYTHING, in_process=True)
    resumed = fedsilo.run(detection_experiment, tmp_path, EVERYTHING, in_process=True)
    assert resumed.summary["cross_site"] == scored.summary["cross_site"]

    events = EventAccumulator(str(tmp_path / "tensorboard/tunnel")).Reload()
    losses = {r["round"]: r["loss"] for r in metrics(tmp_path) if r["site"] == "tunnel"}
    logged = events.Scalars("round/loss")
    assert [event.step for event in logged] == [1, 2]
    assert {event.step: event.value for event in logged} == pytest.approx(losses)


def test_many_sites_are_not_scored_across_unless_asked(detection_experiment, tmp_path):
    few = load_experiment(detection_experiment, {}, tmp_path)
    many = few.changed({"sites": {f"s{n}": few.sites["tunnel"].dump() for n in range(17)}})
    assert few.scores_across_sites
    assert not many.scores_across_sites
    assert many.changed({"report": {"cross-site": True}}).scores_across_sites


@pytest.mark.parametrize(("export", "rounds"), [("last", {2, 3}), ("best", {1, 2, 3})])
def test_rounds_can_go_unscored(export, rounds, fingerprints, detection_experiment, tmp_path):
    settings = {"rounds": 3, "report.score-every": 2, "export": export}
    run = fedsilo.run(detection_experiment, tmp_path, settings, in_process=True)
    assert {row["round"] for row in metrics(run.folder) if "scores" in row} == rounds
    assert set(run.final) == {*SITES, "target"}
    assert "<svg" in (run.folder / "report.html").read_text()
