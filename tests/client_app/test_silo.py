"""What a run does with data that is in both training and validation."""

import pytest

from client_app.silo import SiloData, SiloReader
from fedsilo_core.errors import UserError
from models.registry import make_task
from models.task import TaskSpec
from tests.support.small_sites import write_coco, write_table


def silo(task="captioning", **data):
    spec = TaskSpec(task=task, classes=("car",) * (task == "detection"))
    return SiloReader(make_task(spec)).silo("a", SiloData.parse(data))


@pytest.mark.parametrize("part", [None, {"sites": 1, "name": "site-1"}])
def test_a_patient_of_the_training_set_is_left_out_of_validation(tmp_path, part):
    train = write_table(tmp_path / "train.csv", ["07", "08"])
    val = write_table(tmp_path / "val.csv", [*range(7, 18), "08"])

    read = silo(train=train, val=val, part=part)

    assert (len(read.train.samples), read.val.counts["images"]) == (2, 11)
    assert "08" not in {sample.group for sample in read.val.samples}
    [problem] = read.train.problems + read.val.problems
    assert problem.startswith(f"{val}, line 13")
    assert f"both training and validation; left out of validation. See {train}, line 3" in problem


def test_much_overlap_is_refused(tmp_path):
    train = write_table(tmp_path / "train.csv", "abc")
    with pytest.raises(UserError, match=r"2 of 4 samples.*both training and validation"):
        silo(train=train, val=write_table(tmp_path / "val.csv", "bcde"))


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_image_is_recognised_through_a_link(tmp_path, link):
    train, val = write_coco(tmp_path / "train.json", 3), write_coco(tmp_path / "val.json", 10)
    (linked := tmp_path / "val/4.png").unlink()
    getattr(linked, link)(tmp_path / "train/1.png")

    read = silo("detection", train=train, val=val)

    assert linked not in [sample.path for sample in read.val.samples]
    assert read.val.counts == {"images": 9, "boxes/car": 9}


def test_images_of_one_name_in_two_folders_are_not_one_patient(tmp_path):
    train, val = (write_table(tmp_path / split / "list.csv", [""] * 3) for split in "ab")
    assert silo(train=train, val=val).val.problems == []


def test_validating_on_the_training_set_itself_runs_with_a_warning(tmp_path):
    train = write_table(tmp_path / "train.csv", "abc")
    val = silo(train=train, val=train).val
    assert len(val.samples) == 3
    assert "both training and validation" in val.problems[0]
