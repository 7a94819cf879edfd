import html
import json
import re
import shutil
from dataclasses import replace

import pytest
import scipy.stats

import fedsilo
from models.captioner.task import Captioning
from server_app.history import best_round, headline_of
from server_app.report import ranking, run_page, sections
from server_app.report.charts import Axis
from server_app.report.comparison_page import comparison_page
from server_app.report.ranking import Ranking, paired_difference
from server_app.report.records import FAILED, Arm, Measure, RunRecord
from server_app.run_folder import RunFolder
from strategies.fedavg import FedAvg

HOSTILE = '<script>alert("&")</script>'
QUICK = {"local-steps": 1, "adaptation": "none"}


@pytest.fixture(scope="module")
def finished(detection_experiment, tmp_path_factory):
    settings = QUICK | {"classes": ["car", HOSTILE]}
    for table in ("sites.harbour", "sites.highway", "sites.tunnel", "target"):
        settings[f"{table}.rename"] = {"person": HOSTILE}
    run = fedsilo.run(
        detection_experiment, tmp_path_factory.mktemp("run"), settings, in_process=True
    )
    folder = RunFolder(run.folder)
    return RunRecord.read(folder, folder.read_experiment())


def words(path):
    page = re.sub(r"<style>.*</style>", "", path.read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def test_a_runs_report_is_one_file_with_names_as_text(finished):
    page = finished.folder.report_file.read_text()
    assert "<script" not in page
    assert HOSTILE in words(finished.folder.report_file)
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/jpeg"] * 8
    assert re.findall(r"<h2>(\w+)", page) == [
        "Scores", "Curves", "Local", "Each", "Aggregation", "Sample",
    ]  # fmt: skip


def test_the_answer_absences_and_warnings_come_from_the_runs_files(finished, tmp_path):
    folder = RunFolder(shutil.copytree(finished.folder.path, tmp_path / "copy"))
    absent = {"status": "left-out", "cause": "it did not reply within 5 s"}
    folder.write_metrics(
        [row | absent if row["site"] == "tunnel" else row for row in finished.rows]
    )
    final = {"harbour": 80.0, "highway": 20.0, "tunnel": 50.0, "target": 12.34}
    changes = {"final": {place: {"ap50": ap} for place, ap in final.items()}, "warnings": ["Odd."]}
    folder.write_summary(**finished.summary | changes)
    folder.write_experiment(finished.experiment.changed({"demo-data": str(tmp_path)}))
    run_page.refresh_report(folder)
    text = words(folder.report_file)
    assert "scores 12.3 (ap50 on the target). Its worst site is highway, with 20.0. Odd." in text
    assert "mean over sites target ap50 80.0 20.0 50.0 50.0 12.3" in text
    assert "tunnel 1–2 it did not reply within 5 s" in text
    assert "The data is synthetic" in text


def test_a_deployed_run_shows_its_weights_and_advises_only_what_it_can_do(finished):
    deployed = {"sites": {}, "deployed_sites": dict.fromkeys(finished.experiment.sites, "key")}
    arms = [
        Arm("", [replace(finished, experiment=finished.experiment.model_copy(update=deployed))])
    ]
    [table] = sections.weights(arms).blocks
    assert table.rows == [["", "0.333", "0.333", "0.333"]]
    assert not sections.teacher_and_student(arms, Measure.of([finished])).note


def test_a_failed_run_reports_its_finished_rounds(detection_experiment, tmp_path, monkeypatch):
    aggregate = FedAvg.aggregate
    monkeypatch.setattr(
        FedAvg,
        "aggregate",
        lambda s, state, u: aggregate(s, state, u) if state.round < 2 else 1 / 0,
    )
    with pytest.raises(fedsilo.RunFailed):
        fedsilo.run(detection_experiment, tmp_path, QUICK, in_process=True)
    text = words(tmp_path / "report.html")
    assert "stopped with 1 of 2 rounds finished. ZeroDivisionError" in text
    assert "By round" in text


def test_a_fault_in_the_report_loses_nothing(detection_experiment, tmp_path, monkeypatch, capfd):
    settings = QUICK | {"rounds": 1}
    with monkeypatch.context() as patch:
        patch.setattr(run_page, "_page", lambda run: 1 / 0)
        run = fedsilo.run(detection_experiment, tmp_path, settings, in_process=True)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "completed"
    assert "could not write" in capfd.readouterr().err
    trained = run.model.stat().st_mtime_ns
    fedsilo.run(detection_experiment, tmp_path, settings, in_process=True)
    assert (tmp_path / "report.html").exists()
    assert run.model.stat().st_mtime_ns == trained


def test_the_interval_is_that_of_a_paired_t_test():
    ours, theirs = [31.0, 24.5, 40.0], [29.0, 23.0, 37.0]
    found = paired_difference(dict(enumerate(ours)) | {7: 99.0}, dict(enumerate(theirs)))
    low, high = scipy.stats.ttest_rel(ours, theirs).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx((low, high))


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [
        ([50], ranking.ONE_SEED),
        ([3, 4], ranking.NOISE),
        ([3, 4, 3.5], ranking.BETTER),
        ([-3, -4, -3.5], ranking.WORSE),
        ([1, 1], ranking.NO_SPREAD),
        ([0, 0], ranking.EQUAL),
    ],
)
def test_few_seeds_claim_little(gaps, verdict):
    reference = {seed: 10.0 * seed for seed in range(len(gaps))}
    scores = {seed: reference[seed] + gap for seed, gap in enumerate(gaps)}
    assert paired_difference(scores, reference).verdict == verdict


def arm(record, name, scores, baseline="", **changes):
    runs = []
    for seed, score in enumerate(scores):
        experiment = record.experiment.model_copy(update={"strategy": name, "seed": seed} | changes)
        run = replace(record, experiment=experiment)
        if score is None:
            runs.append(replace(run, status=FAILED, error=HOSTILE, summary={}))
        else:
            final = {"a": {"ap50": 90 - score}, "b": {"ap50": 10.0}, "target": {"ap50": score}}
            runs.append(replace(run, summary=record.summary | {"final": final}))
    return Arm(name, runs, baseline=baseline)


def test_arms_are_ranked_against_fedavg_and_baselines_stand_apart(finished, tmp_path):
    ranked = Ranking(
        [
            arm(finished, "broken", [None] * 3),
            arm(finished, "oracle", [60.0, 71.0, 82.0], baseline="oracle"),
            arm(finished, HOSTILE, [25.0, None, 41.0]),
            arm(finished, "fedavg", [20.0, 30.0, 40.0]),
        ]
    )
    assert ranked.table()[1] == [
        ["1", HOSTILE, "33.0 ± 11.3", "25.0, –, 41.0", "+3.0", "-22.4 to +28.4",
         "within noise; 1 failed"],
        ["2", "fedavg", "30.0 ± 10.0", "20.0, 30.0, 40.0", "", "", "reference"],
        ["", "broken", "–", "–, –, –", "", "", "failed"],
        ["", "oracle", "71.0 ± 11.0", "60.0, 71.0, 82.0", "+41.0", "+38.5 to +43.5", "better"],
    ]  # fmt: skip
    assert ranked.answer().endswith("Its lead of 3.0 over fedavg is within noise.")
    comparison_page(ranked, finished.folder.path.parent).save(tmp_path / "page.html")
    assert "<script" not in (tmp_path / "page.html").read_text()


def test_without_a_target_the_mean_over_sites_ranks(finished):
    target = finished.experiment.target.model_copy(update={"test": None})
    ranked = Ranking([arm(finished, n, [s], target=target) for n, s in [("x", 40.0), ("y", 20.0)]])
    assert ranked.answer() == (
        "y ranks first with 40.0 (ap50, mean over sites). "
        "Its lead of 10.0 over x may be noise: one seed cannot tell."
    )


@pytest.mark.parametrize("values", [[], [0], [3], [0, 0.003], [0.3, 97], [1e3, 2.5e5]])
def test_an_axis_holds_its_values(values):
    axis = Axis("", values, 0, 100)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= axis.at(value) <= 100 for value in values)


def captioned(record, scores, **changes):
    experiment = record.experiment.model_copy(update={"task": "captioning"} | changes)
    summary = record.summary | {"final": {"target": scores}}
    return Arm("x", [replace(record, experiment=experiment, rows=[], summary=summary)])


def test_the_second_score_ranks_where_the_headline_is_undefined(finished):
    scores = {"finding_f1": None, "rouge_l": 0.5, "not_english": 1.0}
    assert "0.500 (rouge_l on the target)" in Ranking([captioned(finished, scores)]).answer()
    [warning] = Captioning(finished.experiment.spec.model_construct(task="captioning")).warnings(
        scores
    )
    assert "rouge_l ranks" in warning

    history = [{"round": n, "site": "a", "scores": scores | {"rouge_l": 1 / n}} for n in (1, 2)]
    assert best_round(history, headline_of(Captioning, history), 2) == 1
    history.append({"round": 2, "site": "b", "scores": {"finding_f1": 0.0}})
    assert headline_of(Captioning, history) == "finding_f1"


def test_finding_words_stand_beside_the_true_ones(finished, tmp_path):
    scores = {"finding_f1": 0.5, "words_generated/edema": 3.0, "words_true/edema": 12.0}
    page = comparison_page(Ranking([captioned(finished, scores)]), finished.folder.path.parent)
    page.save(tmp_path / "page.html")
    assert "generated / true. x target edema 3 / 12" in words(tmp_path / "page.html")


def test_a_strategys_caveat_is_among_the_cautions(finished):
    for steps, count in ((1, 0), (5, 1)):
        runs = arm(finished, "fedsgd", [1.0, 2.0], local_steps=steps).runs
        assert sum("one optimiser step a round" in c for c in sections.cautions(runs)) == count
