import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import box_iou

import fedsilo
from fedsilo import UserError
from fedsilo.explaining import explain
from models.explain.case import Case
from models.explain.counterfactuals import Adversary
from tests.support import processes
from tests.support.dicoms import write_dicom

HOSTILE = "<img src=x onerror=alert(1)>&{{7}}"


@pytest.fixture(scope="module")
def model(detection_experiment, tmp_path_factory):
    """A detector whose cars have a hostile name."""
    settings = {"rounds": 1, "local-steps": 90, "batch-size": 4, "adaptation": "none"}
    settings |= {"trainers": ["highway"], "report.samples": 0}
    out = tmp_path_factory.mktemp("run")
    config = fedsilo.run(detection_experiment, out, settings, in_process=True).model / "config.json"
    config.write_text(config.read_text().replace('"car"', json.dumps(HOSTILE)))
    return config.parent


@pytest.fixture(scope="module")
def scene(model, detection_experiment, tmp_path_factory):
    """The scene with the surest car, at twice the model's size."""
    results = fedsilo.predict(model, detection_experiment.parent / "scenes/highway/train")
    best = max(
        results, key=lambda r: sum(d["score"] * (d["label"] == HOSTILE) for d in r["detections"])
    )
    path = tmp_path_factory.mktemp("images") / f"{HOSTILE}.png"
    Image.open(best["image"]).resize((256, 192)).save(path)
    return path


@pytest.fixture(scope="module")
def explained(model, scene, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    arguments = ["--out", out, "--only", "1", "--induce", "Person@4,2,30,58"]
    done = processes.fedsilo("explain", model, scene, *arguments)
    return out / "explanation.html", json.loads(done.stdout)


def marks(model, image, claim):
    [result] = fedsilo.predict(model, image)
    return any(
        box_iou(torch.tensor([found["box"]]), torch.tensor([claim["box"]])) >= 0.5
        for found in result["detections"]
        if found["label"] == claim["topic"] and found["score"] >= 0.3
    )


def test_the_saved_counterfactuals_remove_a_box_and_induce_one(model, scene, explained):
    first, *_, asked = claims = explained[1]["claims"]
    assert [claim for claim in claims if "counterfactual" in claim] == [first, asked]
    assert (first["box"], asked["box"]) == (explained[1]["detections"][0]["box"], [4, 2, 30, 58])
    for claim, before in ((first, True), (asked, False)):
        assert marks(model, scene, claim) == before
        assert marks(model, claim["counterfactual"]["image"], claim) != before
    assert {Image.open(path).size for path in explained[0].parent.glob("*.png")} == {(256, 192)}


def test_a_boxs_map_lies_on_it(scene, explained):
    claim = explained[1]["claims"][0]
    red, _, blue = np.asarray(Image.open(claim["map"]), int).transpose(2, 0, 1)
    y, x = np.unravel_index((red - blue).argmax(), red.shape)
    x1, y1, x2, y2 = claim["box"]
    assert x1 - 8 < x < x2 + 8
    assert y1 - 8 < y < y2 + 8


def test_the_page_is_one_file_with_names_as_text(explained):
    page = explained[0].read_text()
    assert "<img src=x" not in page
    assert f"<h2>{HOSTILE}.png</h2>" in html.unescape(page)
    assert f"{HOSTILE}, score" in html.unescape(page)
    assert set(re.findall(r'(?:src|href)="(.{11})', page)) == {"data:image/"}
    assert "Research software" in page
    assert "other patients" not in page


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="no Chromium")
def test_choosing_a_box_in_a_browser_shows_its_parts_alone(explained, tmp_path):
    number = explained[1]["claims"][-1]["number"]
    click = f"<script>document.querySelector('button[data-choose=\"{number}\"]').click()</script>"
    page = explained[0].read_text().replace("</body>", f"{click}</body>")
    (tmp_path / "page.html").write_text(re.sub(r"'sha256-.*?'", "'unsafe-inline'", page))
    options = "headless no-sandbox disable-gpu no-first-run disable-background-networking dump-dom"
    command = ["chromium", *(f"--{option}" for option in options.split())]
    command += ["--disable-component-update", f"--user-data-dir={tmp_path}", tmp_path / "page.html"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert set(re.findall(r'data-claim="(\d+)"(?![^>]* hidden)', shown)) == {str(number)}


def test_no_change_found_is_said(model, scene, tmp_path, monkeypatch):
    monkeypatch.setattr(Adversary, "smallest_flip", lambda *_: None)
    [result] = explain(model, scene, tmp_path, counterfactuals=1, budget=0)
    assert result["claims"][0]["counterfactual"] is None
    assert "No such change was found" in (tmp_path / "explanation.html").read_text()


def test_nothing_in_the_folder_is_lost(model, scene, tmp_path):
    in_the_way = ["explanation.html", f"{scene.stem}-01-counterfactual.png"]
    others = [f"{scene.stem}-01-mine.png", f"{scene.stem}-2-01-map.png", "earlier-1"]
    for name in in_the_way + others:
        (tmp_path / name).write_text(name)
    with pytest.raises(UserError):
        explain(model, scene, tmp_path, induce=["person"])
    assert len(list(tmp_path.iterdir())) == 5

    explain(model, scene, tmp_path, counterfactuals=0)
    assert {p.name: p.read_text() for p in (tmp_path / "earlier-2").iterdir()} == {
        name: name for name in in_the_way
    }
    assert [(tmp_path / name).read_text() for name in others] == others
    assert not (tmp_path / in_the_way[1]).exists()


def test_images_of_one_name_are_told_apart_by_as_few_folders_as_will_do(model, tmp_path):
    names = ["kim/pa/1.png", "lee/pa/1.png", "park/흉부/1.png", "park/2.png", "park/2.png"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 24)).save(tmp_path / name)
    explain(model, [tmp_path / name for name in names], tmp_path / "out", counterfactuals=0)
    headings = re.findall("<h2>(.*png)</h2>", (tmp_path / "out/explanation.html").read_text())
    assert headings == [*names[:2], "흉부/1.png", "2.png", "2.png"]


def test_an_empty_answer_does_not_pass_for_a_normal_image(model, scene, tmp_path, monkeypatch):
    monkeypatch.setattr(Case, "_predict", lambda *_: {"detections": []})
    [result] = explain(model, scene, tmp_path)
    assert result["claims"] == []
    assert "does not show that the image is normal" in (tmp_path / "explanation.html").read_text()


def test_the_map_of_a_turned_photograph_lies_on_the_upright_image(model, scene, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(scene).rotate(90, expand=True).save(turned := tmp_path / "turned.png", exif=exif)
    results = explain(model, [scene, turned], tmp_path / "out", counterfactuals=0)
    np.testing.assert_array_equal(*(Image.open(own["claims"][0]["map"]) for own in results))


def test_finished_images_keep_their_page_when_a_later_one_fails(
    model, scene, tmp_path, monkeypatch
):
    Image.new("RGB", (9, 7)).save(small := tmp_path / "small.png")
    monkeypatch.setattr(Adversary, "smallest_flip", lambda *_: None)
    with pytest.raises(UserError, match="has 9 by 7 pixels"):
        explain(model, [scene, small], tmp_path / "out", induce=["person@1,1,20,20"], budget=0)
    assert "No such change" in (tmp_path / "out/explanation.html").read_text()


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"induce": ["person"]}, "name a class and a box"),
        ({"induce": ["persn@1,1,9,9"]}, "did you mean 'person'"),
        ({"induce": ["person@9,9,1,nan"]}, "must be a box within the image"),
        ({"budget": 3}, "budget"),
        ({"counterfactual": 1}, "did you mean 'counterfactuals'"),
    ],
)
def test_mistakes_are_named(model, scene, tmp_path, wishes, message):
    with pytest.raises(UserError, match=message):
        explain(model, scene, tmp_path, **wishes)


def test_the_images_own_folder_is_refused(model, scene):
    with pytest.raises(UserError, match="holds the images themselves"):
        explain(model, scene, scene.parent)


def test_a_captioner_explains_dicom_with_its_normals(captioning_experiment, tmp_path):
    run = fedsilo.run(captioning_experiment, tmp_path / "run", {"rounds": 1}, in_process=True)
    normals = captioning_experiment.parent / "phantoms/target/test"
    pixels = np.random.default_rng(0).integers(0, 4096, (50, 70), np.uint16)
    write_dicom(scan := tmp_path / "1.2.840.dcm", pixels, bits=12, PatientName="Hidden^Name")
    [result] = explain(run.folder, scan, tmp_path / "out", normals=normals, counterfactuals=0)
    claim, page = result["claims"][0], (tmp_path / "out/explanation.html").read_text()
    assert Path(claim["attention"]).name == "1.2.840-01-attention.png"
    assert Image.open(claim["map"]).size == (70, 50)
    assert {Path(normal["image"]) for normal in claim["normals"]} == set(normals.iterdir())
    assert "Of the 4 that your site gave" in page
    assert "Hidden" not in page
    assert "also holds images of other patients" in page
    assert not any(path.stem in page for path in normals.iterdir())
    with pytest.raises(UserError, match="holds the normal images"):
        explain(run.folder, scan, normals, normals=normals)
    (loaded := fedsilo.load_model(run.folder)).use_normals(normals)
    with pytest.raises(UserError, match="holds the normal images"):
        loaded.predict(scan, draw=normals)
