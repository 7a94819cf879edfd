import json

import pytest
from PIL import Image

from data.boxes.formats import read_boxes
from data.dataset import Source
from fedsilo_core.errors import UserError
from tests.support.box_formats import picture

CLASSES = ("car", "person")


def coco(folder, categories, annotations, images=2, **entry):
    for number in range(images):
        picture(folder / f"{number}.jpg")
    document = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "width": 100, "height": 40, **entry}
            for n in range(images)
        ],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [
            {"image_id": 0, "category_id": category, "bbox": box} for category, box in annotations
        ],
    }
    (folder / "a.json").write_text(json.dumps(document))
    return folder / "a.json"


def yolo(folder, names="names: [Person, CAR]", lines="1 0.2 0.5 0.2 0.5\n"):
    for name in ("a.JPG", "empty.png", "no label.jpg"):
        picture(folder / "images/train" / name)
    (folder / "labels/train").mkdir(parents=True)
    (folder / "labels/train/a.txt").write_bytes(lines.encode())
    (folder / "labels/train/empty.txt").touch()
    (folder / "data.yaml").write_text(names)
    return folder / "images/train"


def read(path, classes=CLASSES, **rename):
    return read_boxes(Source(path=path), classes, rename)


def test_classes_match_by_name_whatever_their_case_id_or_order(tmp_path):
    categories = {90: "CAR", 0: " Ｐerson", 7: "dog"}
    dataset = read(coco(tmp_path, categories, [(key, [10, 10, 20, 20]) for key in categories]))
    assert dataset.samples[0].labels.tolist() == [0, 1]
    assert dataset.samples[0].boxes.tolist() == [[10, 10, 30, 30]] * 2
    assert dataset.samples[1].boxes.shape == (0, 4)
    assert dataset.counts == {"images": 2, "boxes/car": 1, "boxes/person": 1}


def test_a_class_that_a_site_has_never_heard_of_is_reported_with_its_own_names(tmp_path):
    path = coco(tmp_path, {1: "Vehicle", 2: "bike"}, [(1, [0, 0, 5, 5])])
    with pytest.raises(UserError, match=r"no class 'car' or 'person'.*Vehicle, bike.*`rename`"):
        read(path)
    dataset = read(path, vehicle="Car")
    assert dataset.counts["boxes/car"] == 1
    assert "no class 'person'; its classes are: Vehicle, bike" in dataset.notes[0]
    with pytest.raises(UserError, match="'auto', which is not in `classes`"):
        read(path, vehicle="auto")


def test_unusable_boxes_are_reported_at_load_and_others_are_clipped(tmp_path):
    boxes = [[5, 5, 10, 0], [20, 20, -5, 5], [200, 0, 9, 9], [90, -3, 30, 10]]
    dataset = read(coco(tmp_path, {1: "car"}, [(1, box) for box in boxes]))
    assert dataset.samples[0].boxes.tolist() == [[90, 0, 100, 7]]
    assert len(dataset.problems) == 3
    assert all("0.jpg" in problem for problem in dataset.problems)


def test_a_few_bad_images_are_skipped_and_many_are_refused(tmp_path):
    path = coco(tmp_path, {1: "car"}, [], images=20)
    (tmp_path / "3.jpg").unlink()
    (tmp_path / "4.jpg").write_bytes((tmp_path / "4.jpg").read_bytes()[:900])
    dataset = read(path)
    assert len(dataset.samples) == 18
    assert "3.jpg: the image is missing" in dataset.problems[0]
    assert "4.jpg: the file is cut short" in dataset.problems[1]
    (tmp_path / "5.jpg").write_text("")
    with pytest.raises(UserError, match="3 of 20 samples cannot be used"):
        read(path)


def test_a_turned_photo_must_agree_with_its_stated_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = coco(tmp_path, {1: "car"}, [], images=1)
    picture(tmp_path / "0.jpg", exif=exif)
    with pytest.raises(UserError, match=r"40x100 when upright, but .*a\.json, image 1 says 100x40"):
        read(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{", "line 1: not valid JSON"), ("[]", "is not COCO"), ('{"images": []}', "`categories`")],
)
def test_a_file_that_is_not_coco(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("names", ["names: [Person, CAR]", "names:\n  1: car\n  0: person"])
@pytest.mark.parametrize(
    "lines",
    ["1 0.2 0.5 0.2 0.5", "\ufeff1.0\t0.2  0.5 0.2 0.5 \r\n\r\n", "1 .1 .25 .3 .25 .2 .75"],
    ids=["clean", "from windows", "polygon"],
)
def test_yolo(tmp_path, names, lines):
    folder = yolo(tmp_path, names, lines)
    (folder / "._a.JPG").write_bytes(b"\0")
    dataset = read(folder)
    assert [len(sample.boxes) for sample in dataset.samples] == [1, 0, 0]
    assert dataset.samples[0].boxes[0].tolist() == pytest.approx([10, 10, 30, 30])
    assert dataset.samples[0].labels.tolist() == [0]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("\n5 0.2 0.5 0.2 0.5", r"a\.txt, line 2: class 5 is not among the 2 names"),
        ("1 20 20 20 20", "shares of the image"),
        ("1 0,2 0,5 0,2 0,5", "expected the numbers"),
        ("1 0.2 0.5 0.2", "expected five numbers"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, lines, cause):
    with pytest.raises(UserError, match=cause):
        read(yolo(tmp_path, lines=lines))


def test_yolos_lost_labels_are_not_read_as_background(tmp_path):
    folder = yolo(tmp_path)
    (tmp_path / "labels").rename(tmp_path / "elsewhere")
    with pytest.raises(UserError, match="no image has a label file"):
        read(folder)


@pytest.mark.parametrize(
    ("path", "rename", "images", "cars"),
    [
        ("kitti/train.json", {}, 505, 2124),
        ("carla/train.json", {"vehicle": "car"}, 265, 378),
        ("day/test.json", {}, 191, 1912),
    ],
)
def test_real_street_counts(real_data, path, rename, images, cars):
    counts = read(real_data / "data/street" / path, ("car",), **rename).counts
    assert (counts["images"], counts["boxes/car"]) == (images, cars)


def test_real_cell_counts(real_data):
    folder = real_data / "data/cells/bccd"
    lines = [n for file in folder.glob("labels/train/*.txt") for n in file.read_text().splitlines()]
    counts = read(folder / "images/train", ("rbc",)).counts
    assert counts["boxes/rbc"] == sum(line.startswith("1 ") for line in lines) > 0


def test_linked_images_and_an_unrelated_yaml_file(tmp_path):
    folder = yolo(tmp_path / "set")
    folder.symlink_to(folder.rename(tmp_path / "big disk"))
    (tmp_path / "set/images/deploy.yaml").write_text("a: 1\n---\nb: 2")
    assert read(folder).counts["boxes/car"] == 1
