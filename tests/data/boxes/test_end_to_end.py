"""From files to losses, scores and predictions, with faults that users of other tools have met."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fedsilo
from data.dataset import Source
from data.images import read_image
from models.detector import views
from models.detector.boxes import PADDING
from models.detector.losses import region_losses
from models.detector.scores import Found, score_detections
from models.detector.settings import PRESETS
from models.detector.task import Detection
from models.task import Batch, TaskSpec
from tests.support.box_formats import CLASSES, WRITERS, Box, Scene, read, write_coco, write_yolo

CAR, PERSON, IGNORED = (2, 2, 22, 18), (2, 22, 12, 38), (40, 0, 100, 40)
TINY = PRESETS["tiny"]


def tiny_task(classes=CLASSES):
    torch.manual_seed(0)
    training = TINY["training"] | {"schedule-steps": 10}
    spec = {"task": "detection", "adaptation": "none", "model": TINY["model"]}
    return Detection(TaskSpec(**spec, classes=classes, training=training))


def scores(samples, *detections):
    """Detections are (label, box), the likeliest first."""
    labels, boxes = zip(*detections, strict=True)
    found = Found(np.array(boxes, float), np.array(labels), np.linspace(0.9, 0.5, len(labels)))
    return score_detections([found], samples, CLASSES)


def street(root, form, ignored):
    boxes = [Box("car", CAR), Box("person", PERSON), *[Box("car", IGNORED, True)] * ignored]
    return read(WRITERS[form](root, [Scene("a", boxes)])).samples


with_ignored_regions = pytest.mark.parametrize(
    "form", ["coco", "kitti", "voc", "bdd100k det_20", "cityscapes", "cityscapes-masks"]
)


@with_ignored_regions
@pytest.mark.parametrize("ignored", [True, False])
def test_an_ignored_region_is_never_trained_as_background(tmp_path, form, ignored):
    task, samples = tiny_task(), street(tmp_path, form, ignored)
    model = task.build()
    image = read_image(samples[0].path)
    seen = [views.plain(model, image)]
    scan = model.scan(views.paint(model, seen), training=True)
    inside = torch.tensor([50.0, 5, 90, 35]).expand_as(scan.proposals)
    truth = views.truth_of(samples, [image], seen)
    _, drawn = region_losses(model, scan._replace(proposals=inside), truth, task.training)
    assert set(drawn.labels.tolist()) - {PADDING} == ({0, 1} if ignored else {0, 1, model.classes})


@with_ignored_regions
def test_an_ignored_region_need_not_be_found_and_finding_it_is_no_mistake(tmp_path, form):
    samples, right = street(tmp_path, form, ignored=True), [(0, CAR), (1, PERSON)]
    for detections in (right, [(0, IGNORED), *right]):
        result = scores(samples, *detections)
        assert [result[name] for name in ("ap", "ap50", "ap50_voc")] == pytest.approx([100] * 3)
    # Only KITTI's regions are for every class.
    result = scores(samples, (1, IGNORED), *right)
    expected = 100 if form == "kitti" else 75
    assert [result["ap50"], result["ap50_voc"]] == pytest.approx([expected] * 2)


@with_ignored_regions
def test_a_small_detection_within_an_ignored_region(tmp_path, form):
    result = scores(street(tmp_path, form, True), (0, (50, 5, 60, 15)), (0, CAR), (1, PERSON))
    assert result["ap50"] == pytest.approx(100)
    assert result["ap50_voc"] == pytest.approx(75 if form == "voc" else 100)  # VOC's own rule


def test_a_region_over_an_object_does_not_take_its_detection(tmp_path):
    region = (2, 4, 22, 18)
    path = WRITERS["kitti"](tmp_path, [Scene("a", [Box("car", CAR), Box("", region, True)])])
    result = scores(read(path).samples, (0, region))
    assert [result["ap50"], result["ap50_voc"]] == pytest.approx([100, 100])


def test_a_batch_of_images_without_boxes_trains(tmp_path):
    task = tiny_task()
    path = write_yolo(tmp_path, [Scene("a", []), Scene("b", []), Scene("c", [Box("car", CAR)])])
    (tmp_path / "labels/train/a.txt").unlink()
    train = task.read(Source(path=path), {})
    batch = Batch(train.samples[:2], task.images.load(train.samples[:2]), [])
    losses = task.learner(task.build(), train).forward(batch, 0).losses
    assert all(loss.isfinite() for loss in losses.values())
    assert losses["roi_class"] > 0 == losses["roi_box"]


def test_ids_with_gaps_and_zero_are_three_classes_that_come_back_by_name(tmp_path):
    boxes = [Box("truck", IGNORED), Box("person", PERSON), Box("car", CAR)]  # ids 0, 7 and 90
    task = tiny_task()
    [sample] = task.read(Source(path=write_coco(tmp_path, [Scene("a", boxes)])), {}).samples
    assert [CLASSES[label] for label in sample.labels] == [box.name for box in boxes]
    model = task.build()
    for label, box in zip(sample.labels, boxes, strict=True):
        with torch.no_grad():
            model.region_head.logits.bias.zero_()[label] = 30
            [prediction] = task.predict(model, [read_image(sample.path)])
        assert {found["label"] for found in prediction["detections"]} == {box.name}


def test_sites_with_other_ids_and_fewer_classes_agree_on_labels(tmp_path):
    both = write_coco(tmp_path / "a", [Scene("a", [Box("car", CAR), Box("person", PERSON)])])
    one = write_coco(tmp_path / "b", [Scene("b", [Box("car", CAR)])])  # its 0 is the other's person
    assert [read(path).samples[0].labels.tolist() for path in (both, one)] == [[0, 1], [0]]
    assert "has no class 'person'" in read(one).notes[0]


def test_an_untrained_model_scores_zero_on_a_minimal_file(tmp_path):
    task, samples = tiny_task(), street(tmp_path, "coco", ignored=False)
    model = task.build()
    with torch.no_grad():
        model.region_head.logits.bias[-1] = 30
        result = task.evaluate(model, samples)
    assert (result["ap50"], result["ap50/car"], result["ap50/truck"]) == (0, 0, None)


@pytest.mark.parametrize("form", ["coco", "yolo", "voc", "bdd100k 2018"])
def test_a_box_covers_its_mark_in_a_turned_photo(tmp_path, form):
    path = WRITERS[form](tmp_path, [Scene("a", [Box("car", (8, 60, 24, 92))], size=(40, 100))])
    upright, exif = Image.new("RGB", (40, 100)), Image.Exif()
    upright.paste("white", (8, 60, 24, 92))
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(next(tmp_path.rglob("a.jpg")), exif=exif)
    [sample] = read(path).samples
    rows, columns = (read_image(sample.path)[0] > 127).numpy().nonzero()
    mark = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert sample.boxes[0].tolist() == pytest.approx(mark)


def test_data_is_indexed_once_not_every_round(detection_experiment, tmp_path, monkeypatch):
    reads, read_source = Counter(), Detection.read

    def counting(task, source, rename):
        reads[source.path] += 1
        return read_source(task, source, rename)

    monkeypatch.setattr(Detection, "read", counting)
    settings = {"rounds": 3, "local-steps": 1, "report.samples": 0, "report.local-models": True}
    settings |= {"model.short-side": 32, "model.long-side": 64}
    fedsilo.run(detection_experiment, tmp_path / "run", settings, in_process=True)
    by_server_and_worker = reads.pop(detection_experiment.parent / "scenes/target/test.json")
    assert by_server_and_worker == 2
    assert list(reads.values()) == [1] * 6
