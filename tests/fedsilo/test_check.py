import functools
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import fedsilo
from fedsilo.checking import check
from fedsilo_core.errors import UserError
from server_app.experiment import merged
from tests.support.small_sites import damage, write_coco, write_image, write_table, write_toml

QUICK = {"preset": "tiny", "rounds": 1, "local-steps": 1, "batch-size": 1}


def detection(folder, changes=None, *, train=None, val=None):
    site = {
        "train": train or write_coco(folder / "train.json", 10),
        "val": val or write_coco(folder / "val.json", 4),
    }
    values = QUICK | {"task": "detection", "classes": ["car", "bus"], "sites": {"a": site}}
    return write_toml(folder / "experiment.toml", merged(values, changes or {}))


def captioning(folder, **site):
    values = QUICK | {"task": "captioning", "sites": {"a": site}}
    return write_toml(folder / "experiment.toml", values)


@pytest.fixture
def command(command_line):
    return functools.partial(command_line, "check")


def told(problems, *words):
    return sum(all(word in problem for word in words) for problem in problems) == 1


def test_sound_boxes_are_counted_by_site_split_and_class(tmp_path, command):
    write_image(tmp_path / "new/0.png")
    target = {"unlabelled": "new", "test": write_coco(tmp_path / "test.json", 3)}

    status, output, errors = command(detection(tmp_path, {"target": target}), "--json")

    found = json.loads(output)
    assert (status, errors, found["refusals"]) == (0, "", [])
    assert found["sites"]["a"]["train"] == {
        **{"images": 10, "patients": 10, "boxes": {"car": 10, "bus": 5}, "reports": 0},
        **{"normal": 0, "skipped": 0, "dropped": {}, "problems": [], "notes": []},
    }
    assert found["sites"]["a"]["val"]["boxes"] == {"car": 4, "bus": 2}
    assert {k: one["images"] for k, one in found["target"].items()} == {"unlabelled": 1, "test": 3}
    assert found["contact_sheet"] == str(tmp_path / "runs/check-experiment.png")


def test_the_contact_sheet_has_each_box_where_the_file_puts_it(tmp_path):
    site = write_toml(tmp_path / "site.toml", {"name": "a", "train": "train.json"})
    write_coco(tmp_path / "train.json", 1)

    sheet = np.asarray(Image.open(check(site, sheet=tmp_path / "sheet.png").sheet), int)

    is_grey = (sheet == sheet[..., :1]).all(2)
    top = np.flatnonzero(is_grey[:, 300])[-240]  # the 64 x 48 image is five times as large
    rows, columns = np.nonzero(~is_grey[top : top + 240, 8:328])
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (50, 50, 150, 150)


def test_every_kind_of_problem_with_boxes_is_listed_though_training_can_start(tmp_path, command):
    def spoil(document):
        document["images"][3]["width"] = 99
        document["annotations"][-1]["bbox"] = [5, 5, 0, 9]
        document["annotations"][-3]["bbox"] = [500, 5, 9, 9]

    file = detection(tmp_path, train=write_coco(tmp_path / "train.json", 50, spoil))
    images = tmp_path / "train"
    (images / "0.png").unlink()
    (images / "1.png").write_bytes((images / "1.png").read_bytes()[:900])
    damage(images / "2.png")
    shutil.copy(images / "4.png", images / "5.png")
    Image.open(images / "6.png").save(tmp_path / "val/0.png", "BMP")
    Image.new("L", (64, 48), 255).save(images / "7.png")

    status, output, _ = command(file, "--json")

    train, val = json.loads(output)["sites"]["a"].values()
    assert (status, train["images"], train["skipped"], len(train["problems"])) == (0, 46, 4, 8)
    assert train["boxes"] == {"car": 45, "bus": 22}
    for words in [
        ("/0.png", "missing"),
        ("/1.png", "cut short"),
        ("/2.png", "damaged"),
        ("/3.png", "99x48"),
        ("/5.png is a duplicate", "/4.png"),
        ("/7.png", "blank"),
        ("49.png", "flat"),
        ("48.png", "outside"),
    ]:
        assert told(train["problems"], "train.json", *words), words
    assert told(val["problems"], "val/0.png is in both training and validation", "train/6.png")


def test_problems_with_reports_have_their_lines(tmp_path):
    more = "train/0.png,0,Small effusion.,no", "train/1.png,1,,", "gone.png,99,Text.,"
    train = write_table(tmp_path / "train.csv", range(12), *more)
    val = write_table(tmp_path / "val.csv", range(11, 21))

    found = check(captioning(tmp_path, train=train, val=val))

    train, val = found.dump()["sites"]["a"].values()
    assert found.refusals == []
    assert [train[key] for key in ("images", "patients", "reports", "normal")] == [12, 12, 12, 6]
    assert told(train["problems"], "train.csv, line 14: duplicate")
    assert told(train["problems"], "train.csv, line 15: empty report")
    assert told(train["problems"], "train.csv, line 16", "missing")
    assert told(val["problems"], "val.csv, line 2", "patient", "both training and validation")


def test_a_refusal_exits_2_and_still_lists_every_problem(tmp_path, command):
    file = detection(tmp_path, train=write_coco(tmp_path / "train.json", 15))
    for n in range(12):
        (tmp_path / f"train/{n}.png").unlink()

    status, output, errors = command(file)

    assert status == 2
    assert errors.count("site a: ") == errors.count("12 of 15 samples cannot be used") == 1
    assert "and 2 more problems" in output
    assert "Training can start" not in output
    assert len(json.loads(command(file, "--json")[1])["sites"]["a"]["train"]["problems"]) == 12


def without_buses(folder):
    write_coco(folder / "train.json", 1)


def with_shared_images(folder):
    shutil.copy(folder / "train.json", folder / "val.json")


def with_broken_json(folder):
    (folder / "val.json").write_text('{"images": [')


def with_damage(folder):
    damage(folder / "train/0.png")
    damage(folder / "train/1.png")


def as_partition(sites):
    def change(folder):
        partition = {"train": "train.json", "sites": sites}
        values = QUICK | {"task": "detection", "classes": ["car"], "partition": partition}
        write_toml(folder / "experiment.toml", values)

    return change


CASES = {
    "sound": ({}, None, None),
    "damage that decoding shows": ({}, with_damage, None),
    "a sound partition": ({}, as_partition(2), None),
    "too many parts": ({}, as_partition(11), "cannot fill 11 sites"),
    "unknown classes": ({"classes": ["cat"]}, None, "has no class 'cat'"),
    "a class without boxes": ({}, without_buses, "no site has a training box of the class 'bus'"),
    "overlap": ({}, with_shared_images, "both training and validation"),
    "a broken file": ({}, with_broken_json, "val.json"),
    "a missing file": ({"target": {"test": "none.json"}}, None, "does not exist"),
    "an empty target": ({"target": {"unlabelled": "empty"}}, None, "holds no images"),
    "a strategy without its needs": ({"strategy": "fada"}, None, "fada"),
    "foreign weights": ({"model": {"weights": "train.json"}}, None, "train.json"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_refuses_exactly_what_a_run_refuses(tmp_path, case):
    changes, spoil, cause = CASES[case]
    file = detection(tmp_path, changes)
    (tmp_path / "empty").mkdir()
    if spoil:
        spoil(tmp_path)

    refusals = check(file).refusals

    if cause is None:
        assert refusals == []
        assert fedsilo.run(file, tmp_path / "run", in_process=True).summary["status"] == "completed"
    else:
        assert cause in refusals[0]
        with pytest.raises(UserError, match=cause):
            fedsilo.run(file, tmp_path / "run", in_process=True)


def test_a_bad_tokenizer_is_a_refusal(tmp_path):
    file = captioning(tmp_path, train=write_table(tmp_path / "train.csv", "abcd"))
    found = check(file, {"model.tokenizer": tmp_path / "train.csv"})
    assert told(found.refusals, "train.csv")
    assert [one.images for one in found.sets] == [3, 1]


def test_a_kit_is_checked_without_a_task_or_classes(tmp_path):
    write_coco(tmp_path / "train.json", 10)
    site = {"name": "north", "train": "train.json", "rename": {"bus": "coach"}, "policy": {}}
    write_toml(tmp_path / "site.toml", site)

    found = check(tmp_path)

    assert (found.task, found.refusals) == ("detection", [])
    assert found.sites["north"]["train"].boxes == {"car": 10, "coach": 5}
    with_damage(tmp_path)
    assert told(check(tmp_path).refusals, "2 of 10 samples")


def test_a_folder_of_data_is_not_taken_for_a_kit(tmp_path):
    with pytest.raises(UserError, match="no site's kit"):
        check(tmp_path)


def test_a_site_with_reports_counts_its_patients_as_a_run_splits_them(tmp_path):
    write_table(tmp_path / "흉부 사진.csv", "aabbccdd")
    found = check(write_toml(tmp_path / "north.toml", {"train": "흉부 사진.csv"}))
    assert found.task == "captioning"
    assert [(one.name, one.images, one.patients) for one in found.sets] == [
        ("north train", 6, 3),
        ("north val", 2, 1),
    ]


@pytest.mark.parametrize(("train", "cause"), [("none", "cannot be read"), (".", "cannot tell")])
def test_a_site_with_no_known_data_is_refused(tmp_path, train, cause):
    found = check(write_toml(tmp_path / "site.toml", {"name": "a", "train": train}))
    assert told(found.refusals, cause)


def test_a_training_image_in_the_targets_test_set_is_found(tmp_path):
    target = {"unlabelled": "test", "test": write_coco(tmp_path / "test.json", 3)}
    file = detection(tmp_path, {"target": target})
    shutil.copy(tmp_path / "train/0.png", tmp_path / "test/0.png")

    unlabelled, test = check(file).target.values()

    assert unlabelled.problems == []
    assert told(test.problems, "both training and the test set", "(a train)")
    assert told(test.dataset.notes, "3 of these images are also among the unlabelled")


def test_odd_file_names_are_printed_as_text(tmp_path, command):
    for n in range(10):
        write_image(tmp_path / f"new/{n}.png")
    (tmp_path / "new/[red]\x1b[2J\udcff.png").touch()
    file = detection(tmp_path, {"target": {"unlabelled": "new"}})

    assert r"[red]\x1b[2J\udcff.png: the file is empty" in command(file)[1]
    assert told(
        json.loads(command(file, "--json")[1])["target"]["unlabelled"]["problems"], "\udcff"
    )


def test_the_sheet_says_what_its_font_cannot_show(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda _, xy, text, *style: drawn.append(text))
    write_image(tmp_path / "흉부 1.png")
    (tmp_path / "t.csv").write_text("image,report\n흉부 1.png,흉수 있음. No edema.", "utf-8")
    check(captioning(tmp_path, train="t.csv", val="t.csv"), sheet=tmp_path / "sheet.png")
    assert {"[..] 1.png", "[..]. No edema.", "[..]: letters that this sheet's font lacks"} < {
        *drawn
    }


def test_a_sheet_that_cannot_be_written_is_no_refusal(tmp_path, caplog):
    found = check(detection(tmp_path), sheet=tmp_path / "train.json/sheet.png")
    assert (found.sheet, found.refusals) == (None, [])
    assert "cannot write the contact sheet" in caplog.text


@pytest.mark.parametrize(
    ("name", "site", "expected"),
    [
        ("street", "kitti", {"images": 505, "boxes": {"car": 2124}}),
        ("chest", "uk", {"images": 23, "patients": 9}),
    ],
)
def test_real_experiments_pass(real_data, name, site, expected):
    found = check(real_data / f"experiments/{name}.toml")
    assert found.refusals == []
    assert expected.items() <= found.sites[site]["train"].dump().items()
