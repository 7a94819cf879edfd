import gc
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

import fedsilo
from data.images import ImageStore
from fedsilo import UserError
from fedsilo.tables import print_final_scores
from tests.support import processes
from tests.support.small_runs import metrics, same_weights


@pytest.fixture(scope="module")
def trained(detection_experiment, tmp_path_factory):
    settings = {"local-steps": 40, "batch-size": 4, "adaptation": "none"}
    settings["sites.highway.val"] = detection_experiment.parent / "scenes/highway/train.json"
    return fedsilo.run(
        detection_experiment, tmp_path_factory.mktemp("run"), settings, in_process=True
    )


def scored_by_pycocotools(annotations, predictions):
    truth = COCO(annotations)
    images = {str(annotations.parent / im["file_name"]): key for key, im in truth.imgs.items()}
    classes = {category["name"].lower(): key for key, category in truth.cats.items()}
    results = [
        {"image_id": images[p["image"]], "category_id": classes[d["label"]], "score": d["score"]}
        | {"bbox": [*d["box"][:2], d["box"][2] - d["box"][0], d["box"][3] - d["box"][1]]}
        for p in predictions
        for d in p["detections"]
    ]
    scorer = COCOeval(truth, truth.loadRes(results), "bbox")
    scorer.params.catIds = sorted({result["category_id"] for result in results})
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return {"ap": 100 * scorer.stats[0], "ap50": 100 * scorer.stats[1]}


def test_the_run_folder(trained):
    assert (trained.summary["status"], trained.summary["rounds"]) == ("completed", 2)
    sites = ["harbour", "highway", "tunnel", "target"]
    assert list(trained.final) == sites
    rows = metrics(trained.folder)
    assert [(row["round"], row["site"]) for row in rows] == [(n, s) for n in (1, 2) for s in sites]
    assert rows[-1]["scores"] == trained.final["target"]
    assert rows[0]["weight"] == pytest.approx(1 / 3)
    assert rows[4]["loss"] < rows[0]["loss"]
    assert {file.name for file in trained.model.iterdir()} == {"model.safetensors", "config.json"}


def test_predict_and_evaluate_agree_with_the_summary(trained, detection_experiment, tmp_path):
    data = detection_experiment.parent / "scenes/highway/train.json"
    done = processes.fedsilo("predict", trained.model, data.parent / "train", "--draw", tmp_path)
    predictions = [json.loads(line) for line in done.stdout.splitlines()]
    expected = trained.final["highway"]
    assert expected["ap50"] > 10
    for name, value in scored_by_pycocotools(data, predictions).items():
        assert value == pytest.approx(expected[name], abs=0.5)
    assert len(list(tmp_path.glob("*.png"))) == len(predictions) == 8
    scores = json.loads(processes.fedsilo("evaluate", trained.folder, data).stdout)
    assert scores == pytest.approx(expected, abs=0.5)


def test_boxes_are_in_the_images_own_pixels(trained, detection_experiment, tmp_path):
    small = next(detection_experiment.parent.glob("scenes/highway/train/*.png"))
    Image.open(small).resize((512, 384), Image.Resampling.NEAREST).save(tmp_path / "large.png")
    first, second = fedsilo.predict(trained.model, [small, tmp_path / "large.png"])
    boxes = [found["box"] for found in second["detections"]]
    best = [4 * value for value in first["detections"][0]["box"]]
    assert any(box == pytest.approx(best, abs=12) for box in boxes)


def test_drawing_overwrites_neither_its_input_nor_a_namesake(trained, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        Image.new("RGB", (64, 64)).save(tmp_path / folder / "x.png")
    model = fedsilo.load_model(trained.folder)
    model.predict([tmp_path / "a", tmp_path / "b"], draw=tmp_path / "drawn")
    assert sorted(path.name for path in tmp_path.glob("drawn/*")) == ["x-2.png", "x.png"]
    with pytest.raises(UserError, match="holds the images themselves"):
        model.predict(tmp_path / "a", draw=tmp_path / "a")


def test_drawing_never_reaches_an_image_through_a_link(trained, tmp_path, monkeypatch):
    Image.new("RGB", (64, 64)).save(image := tmp_path / "x.png")
    before = image.stat().st_mtime_ns
    (links := tmp_path / "links").mkdir()
    (links / "x.png").symlink_to(image)
    model = fedsilo.load_model(trained.folder)
    with pytest.raises(UserError, match="holds the images themselves"):
        model.predict(links, draw=links)
    monkeypatch.setenv("HOME", str(tmp_path))
    model.predict("~/x.png", draw="~/links")
    assert not (links / "x.png").is_symlink()
    assert image.stat().st_mtime_ns == before

    (tmp_path / "blocked/x.png").mkdir(parents=True)
    with pytest.raises(UserError, match="cannot write to"):
        model.predict(image, draw=tmp_path / "blocked")


def test_a_file_name_that_is_not_text_gives_valid_json(trained, tmp_path, command_line):
    Image.new("RGB", (64, 64)).save(image := tmp_path / "흉부\udcff.png")
    status, output, _ = command_line("predict", trained.model, image)
    assert (status, json.loads(output)["image"]) == (0, str(image))


def test_final_scores_line_up(capsys):
    final = {"a": {"ap50": 100.0, "ap50/car": 1.0}, "b": {"ap50": 0.001}, "target": {}}
    print_final_scores({"final": final, "model_round": 1, "synthetic_data": False})
    assert capsys.readouterr().out.split()[-4:] == ["ap50", "100.0", "0.0", "–"]


def test_a_bad_image_or_model_is_named(trained, tmp_path):
    with pytest.raises(UserError, match=r"x\.png: the image is missing"):
        fedsilo.predict(trained.model, tmp_path / "x.png")
    with pytest.raises(UserError, match="is not a model"):
        fedsilo.load_model(tmp_path)
    shutil.copytree(trained.model, tmp_path / "copy")
    (tmp_path / "copy/model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="is damaged"):
        fedsilo.load_model(tmp_path / "copy")


def test_the_seed_decides_the_weights(detection_experiment, tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        fedsilo.run(detection_experiment, tmp_path / name, {"seed": seed}, in_process=True)
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert not same_weights(tmp_path / "a", tmp_path / "c")


@pytest.mark.parametrize("task", ["detection", "captioning"])
def test_a_finished_run_frees_its_images_and_models_at_once(task, request, tmp_path):
    """A site or a comparison goes on to many runs, and the collector seldom comes by."""
    experiment = request.getfixturevalue(f"{task}_experiment")

    def alive():
        return {id(o) for o in gc.get_objects() if issubclass(type(o), ImageStore | nn.Module)}

    fedsilo.run(experiment, tmp_path / "imports", {"rounds": 1}, in_process=True)
    gc.collect()
    gc.disable()
    try:
        before = alive()
        fedsilo.run(experiment, tmp_path / "run", {"training.robust-budget": 0.01}, in_process=True)
        assert alive() <= before
    finally:
        gc.enable()


def test_a_finished_or_foreign_folder_is_never_overwritten(detection_experiment, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    first = fedsilo.run(detection_experiment, tmp_path / "run", in_process=True)
    (tmp_path / "mine").mkdir()
    shutil.copy(detection_experiment, tmp_path / "mine/experiment.toml")
    shutil.copytree(detection_experiment.parent / "scenes/tunnel", tmp_path / "mine/sites/tunnel")
    before = files()
    assert fedsilo.run(detection_experiment, tmp_path / "run") == first
    with pytest.raises(UserError, match="`seed` is 0 there, not 1"):
        fedsilo.run(detection_experiment, tmp_path / "run", {"seed": 1})
    for foreign in (tmp_path, tmp_path / "mine"):
        with pytest.raises(UserError, match="not a run folder"):
            fedsilo.run(detection_experiment, foreign)
    assert files() == before


def test_a_mistake_gives_one_line_and_status_2(tmp_path):
    done = processes.fedsilo("run", "demo-detection", "--set", "round=3", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: unknown setting 'round'; did you mean 'rounds'?\n"
    assert not list(tmp_path.iterdir())


def test_a_class_that_no_site_has_stops_the_run_before_training(
    detection_experiment, tmp_path, capsys
):
    with pytest.raises(UserError, match="no site has a training box of the class 'persons'"):
        fedsilo.run(
            detection_experiment, tmp_path, {"classes": ["car", "persons"]}, in_process=True
        )
    assert "has no class 'persons'; its classes are: car, person" in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()
    assert fedsilo.run(detection_experiment, tmp_path, in_process=True).summary["rounds"] == 2


@pytest.mark.flower
def test_a_failed_run_exits_with_status_1(detection_experiment, tmp_path):
    diverge = ["--set", "training.learning-rate=1e30"]
    done = processes.fedsilo("run", detection_experiment, "--out", tmp_path, *diverge)
    assert done.returncode == 1
    assert "error: round 1 failed: 0 of 3 sites" in done.stderr
    assert "Traceback" not in done.stderr
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


def test_importing_beside_a_models_file_names_the_clash(tmp_path):
    (tmp_path / "data").mkdir()
    command = [sys.executable, "-c", "import fedsilo, sys; assert 'torch' not in sys.modules"]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    (tmp_path / "models.py").touch()
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "models.py hides fedsilo's own package 'models'" in done.stderr


@pytest.mark.parametrize("name", ["street", "cells"])
def test_real_experiments_train(real_data, tmp_path, name):
    short = {"rounds": 1, "local-steps": 4, "model.short-side": 128, "report.cross-site": False}
    short["resources.cpus-per-client"] = 1
    run = fedsilo.run(real_data / f"experiments/{name}.toml", tmp_path, short, in_process=True)
    assert "target_roi_box" in metrics(tmp_path)[0]["losses"]
    assert all(0 <= scores["ap50"] <= 100 for scores in run.final.values())


def test_evaluate_takes_the_keys_of_a_data_path(
    trained, detection_experiment, tmp_path, command_line
):
    data = detection_experiment.parent / "scenes/target/test.json"
    (tmp_path / "wide.json").write_text(data.read_text(), "utf-16")
    keys = ["--set=encoding=utf-16", f"--set=images={data.parent}"]
    scores = json.loads(command_line("evaluate", trained.folder, tmp_path / "wide.json", *keys)[1])
    assert scores == fedsilo.evaluate(trained.folder, data)
    with pytest.raises(UserError, match="did you mean 'where'"):
        fedsilo.evaluate(trained.folder, data, were={"a": "b"})
    status, _, errors = command_line("evaluate", trained.folder, data, "--set=rename.a=b")
    assert (status, "unknown setting 'rename'" in errors) == (2, True)


def test_a_picture_keeps_the_whole_of_a_dicom_uid(trained, detection_experiment, tmp_path):
    image = next(detection_experiment.parent.glob("scenes/highway/train/*.png"))
    (tmp_path / "1.2.840.7").write_bytes(image.read_bytes())
    fedsilo.predict(trained.model, tmp_path / "1.2.840.7", tmp_path / "drawn")
    assert (tmp_path / "drawn/1.2.840.7.png").exists()
