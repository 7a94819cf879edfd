"""Every format gives back the boxes that were written, however its files were saved."""

import shutil
import unicodedata

import pytest

from data.boxes.formats import recognise
from data.dataset import Source
from fedsilo_core.errors import UserError
from tests.support.box_formats import CLASSES, WRITERS, Box, Scene, boxes_of, random_scenes, read

every_format = pytest.mark.parametrize("form", WRITERS)
with_own_names = pytest.mark.parametrize("form", [f for f in WRITERS if "cityscapes" not in f])


def content(dataset, classes=CLASSES):
    assert dataset.problems == []
    return [((s.width, s.height), boxes_of(s, classes)) for s in dataset.samples]


def expected(scenes):
    return [(scene.size, sorted(scene.boxes)) for scene in scenes]


def text_files(root):
    return [path for path in root.rglob("*") if path.suffix in (".json", ".txt", ".xml", ".yaml")]


@every_format
@pytest.mark.parametrize("seed", range(5))
def test_boxes_come_back_as_written(tmp_path, form, seed):
    whole = seed % 2 or form == "cityscapes-masks"
    scenes = random_scenes(seed, ignored=form not in ("yolo", "kitti"), whole_pixels=whole)
    path = WRITERS[form](tmp_path, scenes)
    assert recognise(Source(path=path)) == form.split()[0]
    dataset = read(path)
    assert content(dataset) == expected(scenes)
    assert dataset.notes == []
    cars = [box for scene in scenes for box in scene.boxes if box.name == "car" and not box.ignored]
    assert dataset.counts["boxes/car"] == len(cars)


@every_format
def test_without_classes_all_of_the_datas_own_are_read(tmp_path, form):
    path = WRITERS[form](tmp_path, random_scenes(0, whole_pixels=True))
    counts = {key.lower(): count for key, count in read(path, ()).counts.items()}
    assert counts == read(path).counts


def from_windows(root):
    for file in text_files(root):
        text = file.read_text("utf-8").replace("\n", " \r\n\r\n")
        file.write_bytes(("\ufeff" + text).encode())


def from_a_mac(root):
    for path in list(root.rglob("*")):
        (path.parent / f"._{path.name}").write_bytes(b"\0\5\x16\7")
        (path.parent / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")


def from_a_camera(root):
    for path in [*root.rglob("*.jpg"), *root.rglob("*8bit.png"), *root.rglob("image_2/*")]:
        path.rename(path.with_suffix(path.suffix.upper()))


@every_format
@pytest.mark.parametrize("change", [from_windows, from_a_mac, from_a_camera])
def test_files_as_people_save_them(tmp_path, form, change):
    scenes = random_scenes(1, whole_pixels=True)
    path = WRITERS[form](tmp_path, scenes)
    change(tmp_path)
    assert content(read(path)) == expected(scenes)


@with_own_names
def test_file_names_with_spaces_and_decomposed_hangul(tmp_path, form):
    scenes = [Scene("거리 사진 1.5", [Box("car", (10, 10, 30, 30))])]
    path = WRITERS[form](tmp_path, scenes)
    for image in [*tmp_path.rglob("*.jpg"), *tmp_path.rglob("*.png")]:
        image.rename(image.with_name(unicodedata.normalize("NFD", image.name)))
    assert content(read(path, ["car"])) == expected(scenes)


@with_own_names
@pytest.mark.parametrize("encoding", ["cp949", "utf-16"])
def test_another_encoding_is_read_when_stated_and_otherwise_named(tmp_path, form, encoding):
    scenes = [Scene("a", [Box("자동차", (10, 10, 30, 30))])]
    path = WRITERS[form](tmp_path, scenes)
    for file in text_files(tmp_path):
        file.write_text(file.read_text("utf-8"), encoding)
    assert content(read(path, ["자동차"], encoding=encoding), ["자동차"]) == expected(scenes)
    with pytest.raises(UserError, match="`encoding`"):
        read(path, ["자동차"])


@every_format
def test_images_that_are_kept_elsewhere(tmp_path, form):
    scenes = random_scenes(2, whole_pixels=True)
    path = WRITERS[form](tmp_path / "set", scenes)
    elsewhere = shutil.move(read(path).samples[0].path.parent, tmp_path / "big disk")
    if form == "yolo":
        path = tmp_path / "set/labels/train"
    assert content(read(path, images=elsewhere)) == expected(scenes)
    with pytest.raises(UserError, match=r"image is missing|`images`|holds no images"):
        read(path)


@every_format
def test_a_missing_or_truncated_image_is_named_and_skipped(tmp_path, form):
    path = WRITERS[form](tmp_path, random_scenes(3, whole_pixels=True))
    missing, cut = (sample.path for sample in read(path).samples[2:4])
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:-200])
    dataset = read(path, strict=False)
    assert len(dataset.samples) == 4
    assert len(dataset.problems) == 2
    assert any("000002" in text and "missing" in text for text in dataset.problems)
    assert any(str(cut) in text and "cut short" in text for text in dataset.problems)
    with pytest.raises(UserError, match="samples cannot be used"):
        read(path)


@pytest.mark.parametrize(
    ("form", "place"),
    [
        ("coco", "instances_train2017.json, image 1, annotation 2"),
        ("yolo", "a.txt, line 2"),
        ("kitti", "a.txt, line 2"),
        ("voc", "a.xml, object 2"),
        ("bdd100k 2018", "train.json, entry 1, label 2"),
        ("bdd100k by image", "a.json, label 2"),
        ("cityscapes", "polygons.json, object 4"),
    ],
)
@pytest.mark.parametrize("corners", [(5, 5, 20, 5), (110, 5, 120, 9)], ids=["flat", "outside"])
def test_an_unusable_box_is_reported_with_its_place(tmp_path, form, place, corners):
    good = Box("car", (10, 10, 30, 30))
    dataset = read(WRITERS[form](tmp_path, [Scene("a", [good, Box("car", corners)])]))
    assert boxes_of(dataset.samples[0]) == [good]
    [problem] = dataset.problems
    assert f"{place}: the box [" in problem


@every_format
def test_an_attribute_that_no_image_has_is_refused(tmp_path, form):
    path = WRITERS[form](tmp_path, random_scenes(0, 1, whole_pixels=True))
    with pytest.raises(UserError, match="`where` has an unknown attribute 'weather'"):
        read(path, where={"weather": "rainy"})
