"""Real files in each format, against counts that are taken from their text."""

import re
from collections import Counter

import pytest

from tests.support.box_formats import read


@pytest.fixture
def formats(real_data):
    return real_data / "data/formats"


def found_in(files, pattern):
    return Counter(name for file in files for name in re.findall(pattern, file.read_text()))


def boxes(dataset):
    counts = dataset.counts.items()
    return {key.removeprefix("boxes/"): n for key, n in counts if n and key != "images"}


def test_kitti(formats):
    names = found_in(formats.glob("kitti/training/label_2/*.txt"), r"(?m)^\w+")
    regions = names.pop("DontCare")
    dataset = read(formats / "kitti", ())
    assert (len(dataset.samples), boxes(dataset), dataset.problems) == (2, names, [])
    cars = read(formats / "kitti", ["car"]).samples
    assert sum(sample.crowd.sum() for sample in cars) == regions == 7
    assert cars[0].boxes[0].tolist() == pytest.approx([387.63, 181.54, 423.81, 203.12])


@pytest.mark.parametrize("name", ["unitest_val_bdd.json", "unitest_val_bdd_older.json"])
def test_bdd100k(formats, name):
    file = formats / "bdd100k/labels" / name
    dataset = read(file, (), where={"timeofday": "daytime"})
    assert boxes(dataset) == found_in([file], r'"category": "(.*?)"')
    assert (sum(boxes(dataset).values()), dataset.problems) == (34, [])


def test_voc_reports_its_two_boxes_of_no_size(formats):
    names = found_in(formats.glob("voc/Annotations/*.xml"), r"<name>(.*?)</name>")
    dataset = read(formats / "voc", ())
    assert (len(dataset.samples), boxes(dataset)) == (4, names - Counter(RBC=2))
    assert [re.findall(r"(\d+)\.xml, object", p) for p in dataset.problems] == [
        ["00338"],
        ["00343"],
    ]


def test_coco(formats):
    dataset = read(formats / "coco", ())
    people = found_in([formats / "coco/test_coco.json"], r'"iscrowd": (\d)')
    assert (len(dataset.samples), boxes(dataset)) == (4, {"person": people["0"]})
    assert sum(len(sample.boxes) for sample in dataset.samples) == people.total() == 14


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_yolo(formats, split):
    kinds = found_in(formats.glob(f"yolo/labels/{split}/*.txt"), r"(?m)^\d+")
    names = {("WBC", "RBC", "Platelets")[int(kind)]: count for kind, count in kinds.items()}
    dataset = read(formats / "yolo/images" / split, ())
    assert (len(dataset.samples), boxes(dataset), dataset.problems) == (2, names, [])
