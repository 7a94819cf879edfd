"""What is particular to one format."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from data.boxes.formats import recognise
from data.dataset import Source
from fedsilo_core.errors import UserError
from tests.support.box_formats import (
    WRITERS,
    Box,
    Scene,
    boxes_of,
    picture,
    random_scenes,
    read,
    save,
    write_bdd_2018,
    write_bdd_det_20,
    write_cityscapes,
    write_cityscapes_masks,
    write_coco,
    write_kitti,
    write_voc,
    write_yolo,
)

A, B = (10, 10, 30, 30), (50, 5, 90, 35)
ONE_CAR = [Scene("a", [Box("car", A)])]


def stems(dataset):
    return [sample.path.stem for sample in dataset.samples]


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    save(path, document)


def by_time(*times):
    return [
        Scene(str(n), [Box("car", A)], attributes={"timeofday": t}) for n, t in enumerate(times)
    ]


@pytest.mark.parametrize("form", [f for f in WRITERS if f.startswith(("coco", "bdd"))])
def test_where_chooses_by_attribute_and_opens_no_other_image(tmp_path, form):
    path = WRITERS[form](tmp_path, by_time("daytime", "night", "Daytime", "dawn/dusk"))
    next(tmp_path.rglob("1.jpg")).unlink()
    dataset = read(path, ["car"], where={"TimeOfDay": "daytime"})
    assert (stems(dataset), dataset.problems, dataset.notes) == (["0", "2"], [], [])
    dataset = read(path, ["car"], where={"timeofday": ["dawn/dusk", "dusk"]})
    assert stems(dataset) == ["3"]
    assert "no image has `timeofday` 'dusk'" in dataset.notes[0]
    with pytest.raises(UserError, match=r"no image has `timeofday` 'day', only: .*daytime, night"):
        read(path, where={"timeofday": "day"})
    with pytest.raises(UserError, match="did you mean 'timeofday'"):
        read(path, where={"timeoday": "daytime"})


@pytest.mark.parametrize("setting", [{"columns": {"image": "file"}}, {"section": "findings"}])
def test_settings_for_reports_are_refused(tmp_path, setting):
    with pytest.raises(UserError, match="is a setting for reports"):
        read(write_coco(tmp_path, ONE_CAR), **setting)


def test_other_data_is_not_taken_for_boxes(tmp_path):
    reports = save(tmp_path / "r/annotation.json", {"train": [{"image_path": ["a.png"]}]})
    study = save(tmp_path / "x/1.xml", "<eCitation><Abstract/></eCitation>")
    for path in (reports, reports.parent, study.parent, tmp_path / "nothing"):
        assert recognise(Source(path=path)) is None
    with pytest.raises(UserError, match="cannot tell the format"):
        read(study.parent)
    with pytest.raises(UserError, match="did you mean 'kitti'"):
        read(study.parent, format="kiti")


def test_kitti_dont_care_is_ignored_for_every_class(tmp_path):
    path = write_kitti(tmp_path, [Scene("a", [Box("car", A), Box("", B, True), Box("van", A)])])
    dataset = read(path, ["car", "person"])
    assert boxes_of(dataset.samples[0]) == [
        ("car", A, False),
        ("car", B, True),
        ("person", B, True),
    ]
    assert dataset.counts == {"images": 1, "boxes/car": 1, "boxes/person": 0}
    assert list(read(path, ()).counts) == ["images", "boxes/Car", "boxes/Van"]
    assert ("car", A, True) in boxes_of(read(path, ["car"], {"Van": "DontCare"}).samples[0])


@pytest.mark.parametrize("named", ["", "training", "training/label_2", "training/image_2"])
def test_kitti_by_any_of_its_folders(tmp_path, named):
    write_kitti(tmp_path, ONE_CAR)
    picture(tmp_path / "testing/image_2/a.png")
    assert [s.path for s in read(tmp_path / named).samples] == [tmp_path / "training/image_2/a.png"]


def test_kitti_archives_unpacked_side_by_side(tmp_path):
    write_kitti(tmp_path, ONE_CAR)
    for name in ("image_2", "label_2"):
        shutil.move(tmp_path / "training" / name, tmp_path / f"data_object_{name}/training/{name}")
    assert stems(read(tmp_path)) == ["a"]


def test_a_bad_kitti_line_is_named(tmp_path):
    save(write_kitti(tmp_path, ONE_CAR) / "label_2/a.txt", "\nCar 0 0 0 1,5 2 3 4\n")
    with pytest.raises(UserError, match=r"a\.txt, line 2: expected a class and then the numbers"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("write", "name"), [(write_kitti, "ImageSets/val.txt"), (write_voc, "ImageSets/Main/val.txt")]
)
def test_a_split_list_chooses_the_images(tmp_path, write, name):
    write(tmp_path, random_scenes(0))
    dataset = read(save(tmp_path / name, "000004\r\n\r\n000000 -1\r\n7\r\n"), strict=False)
    assert stems(dataset) == ["000000", "000004"]
    assert dataset.problems == [f"{tmp_path / name}, line 4: '7' has no annotation file"]


@pytest.mark.parametrize("write", [write_kitti, write_voc])
def test_an_image_without_an_annotation_file_is_unlabelled_not_empty(tmp_path, write):
    path = write(tmp_path, ONE_CAR)
    picture(read(path).samples[0].path.with_name("b.png"))
    dataset = read(path, ["car"])
    assert stems(dataset) == ["a"]
    assert "b.png" in dataset.notes[0]


def test_voc_beside_its_images_with_stale_names_and_no_size(tmp_path):
    write_voc(tmp_path, [Scene("a", [Box("car", A), Box("car", B, True)])])
    shutil.move(tmp_path / "JPEGImages/a.jpg", tmp_path / "Annotations")
    folder = (tmp_path / "Annotations").rename(tmp_path / "photos")
    edit(folder / "a.xml", "a.jpg", "IMG_0001.jpg")
    edit(folder / "a.xml", "<width>100</width>", "<width>0</width>")
    edit(folder / "a.xml", "<difficult>1</difficult>", "<Difficult> TRUE </Difficult>")
    [sample] = read(folder).samples
    assert boxes_of(sample) == [("car", A, False), ("car", B, True)]
    assert sample.difficult


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("<xmin>10<", "<xmin>1,5<", "object 1: <bndbox/xmin> should be a number, not '1,5'"),
        ("<width>100<", "<width>200<", r"100x40 when upright, but .*a\.xml says 200x40"),
        ("</annotation>", "", r"a\.xml, line \d+: not valid XML"),
    ],
)
def test_a_bad_voc_file_is_named(tmp_path, old, new, cause):
    edit(write_voc(tmp_path, ONE_CAR) / "Annotations/a.xml", old, new)
    with pytest.raises(UserError, match=cause):
        read(tmp_path)


def test_bdd_near_misses_are_ignored_unless_they_are_asked_for(tmp_path):
    path = write_bdd_det_20(tmp_path, [Scene("a", [Box("car", A), Box("other vehicle", B)])])
    assert boxes_of(read(path).samples[0]) == [("car", A, False), ("car", B, True)]
    assert read(path, rename={"other vehicle": "truck"}).counts["boxes/truck"] == 1


def test_a_bad_bdd_entry_is_skipped_alone(tmp_path):
    path = write_bdd_2018(tmp_path, by_time(*["night"] * 3))
    edit_json(path, lambda frames: frames[1]["labels"][0]["box2d"].pop("y2"))
    dataset = read(path, strict=False)
    assert stems(dataset) == ["0", "2"]
    assert "train.json, entry 2 is not BDD100K" in dataset.problems[0]
    assert "`y2`" in dataset.problems[0]


def test_bdd_splits_are_never_mixed(tmp_path):
    write_bdd_2018(tmp_path, ONE_CAR)
    path = write_bdd_2018(tmp_path, ONE_CAR, "val")
    assert read(path).samples[0].path.parent.name == "val"
    with pytest.raises(UserError, match="several lists of labels; name one"):
        read(path.parent)


def test_cityscapes_polygons_come_first_and_masks_on_request(tmp_path):
    write_cityscapes(tmp_path, ONE_CAR)
    path = write_cityscapes_masks(tmp_path, [Scene("a", [Box("car", B)])])
    for named in (path, path / "aachen", tmp_path / "leftImg8bit/train", tmp_path):
        assert boxes_of(read(named).samples[0]) == [("car", A, False)]
    assert boxes_of(read(path, format="cityscapes-masks").samples[0]) == [("car", B, False)]
    write_cityscapes(tmp_path, ONE_CAR, "val")
    with pytest.raises(UserError, match="holds the splits train, val"):
        read(tmp_path)


def test_a_cityscapes_instance_in_two_pieces_has_one_box(tmp_path):
    path = write_cityscapes_masks(tmp_path, [Scene("a", [Box("car", B)])])
    [file] = path.rglob("*.png")
    mask = np.array(Image.open(file))
    mask[:, 60:65] = 17  # a pole
    Image.fromarray(mask).save(file)
    assert boxes_of(read(path).samples[0]) == [("car", B, False)]
    Image.fromarray(mask.astype(np.uint8)).save(file)
    with pytest.raises(UserError, match="16-bit instance ids"):
        read(path)


def test_cityscapes_by_city_and_by_density_of_fog(tmp_path):
    cities = [Scene("1", [Box("car", A)], attributes={"city": c}) for c in ("bonn", "ulm")]
    path = write_cityscapes(tmp_path, cities)
    assert stems(read(path, where={"city": "Ulm"})) == ["ulm_1_000019_leftImg8bit"]
    foggy = tmp_path / "leftImg8bit_foggy/train"
    for beta in (0.01, 0.02):
        picture(foggy / f"ulm/ulm_1_000019_leftImg8bit_foggy_beta_{beta}.png")
    assert len({s.group for s in read(path, images=foggy, where={"city": "ulm"}).samples}) == 1
    [sample] = read(path, images=foggy, where={"variant": "foggy_beta_0.02"}).samples
    assert sample.path.name.endswith("0.02.png")


@pytest.mark.parametrize("name", ["..\\train2017\\a.jpg", "C:\\Users\\me\\a.jpg", "/mnt/x/A.jpg"])
def test_coco_file_names_from_other_machines(tmp_path, name):
    path = write_coco(tmp_path, ONE_CAR)
    edit_json(path, lambda document: document["images"][0].update(file_name=name))
    assert read(path).samples[0].path.resolve() == tmp_path / "train2017/a.jpg"


def test_coco_as_exporters_write_it(tmp_path):
    def export(document):
        document["images"][0].update(id="0", width="100", height=40.0, license=None)
        document["annotations"][0].update(bbox=["10", "10", "20", "20"], area=float("nan"))
        document["annotations"][0].update(iscrowd="false")
        document["annotations"][1].update(iscrowd=1.0)

    path = write_coco(tmp_path, [Scene("a", [Box("car", A), Box("car", B)])])
    edit_json(path, export)
    assert boxes_of(read(path).samples[0]) == [("car", A, False), ("car", B, True)]


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("annotations", {"bbox": []}, "annotation 2: `bbox` is not [x, y, width, height]"),
        ("annotations", {"bbox": [None, 1, 2, 3]}, "annotation 2: `bbox` is not"),
        ("annotations", {"category_id": 5}, "annotation 2: category 5 is not listed"),
        ("annotations", {"image_id": 99}, "annotation 2: its image 99 is not listed"),
        ("images", {"file_name": "0.jpg"}, "image 2: a duplicate"),
    ],
)
def test_a_bad_coco_entry_is_named(tmp_path, table, change, cause):
    path = write_coco(tmp_path, by_time("day", "day"))
    edit_json(path, lambda document: document[table][1].update(change))
    [problem] = read(path, strict=False).problems
    assert f"{path}, {cause}" in problem


def test_yolo_by_a_list_of_images_or_its_label_folder(tmp_path):
    write_yolo(tmp_path, random_scenes(0, 3))
    listing = save(
        tmp_path / "train.txt", "./images/train/000000.jpg\n.\\images\\train\\000002.jpg"
    )
    assert stems(read(listing)) == ["000000", "000002"]
    assert read(tmp_path / "labels/train").counts == read(tmp_path / "images/train").counts
    with pytest.raises(UserError, match="name one's folder, such as images/train"):
        read(tmp_path / "data.yaml")


def test_a_yolo_list_as_cvat_writes_it(tmp_path):
    write_yolo(tmp_path, ONE_CAR)
    assert stems(read(save(tmp_path / "train.txt", "data/images/train/a.jpg"))) == ["a"]
    with pytest.raises(UserError, match="the image is missing"):
        read(save(tmp_path / "train.txt", "elsewhere/a.jpg"))


def test_yolos_keypoints_are_no_polygon(tmp_path):
    path = write_yolo(tmp_path, ONE_CAR)
    save(tmp_path / "data.yaml", "kpt_shape: [2, 2]\nnames: [car]")
    save(tmp_path / "labels/train/a.txt", "0 .2 .5 .2 .5 .15 .3 .25 .7")
    assert boxes_of(read(path).samples[0]) == [("car", A, False)]


@pytest.mark.parametrize(
    "splits", [("train", "val"), ("train2017", "val2017"), ("Training", "validation")]
)
def test_yolo_splits_are_never_mixed_and_images_without_labels_are_counted(tmp_path, splits):
    write_yolo(tmp_path, ONE_CAR)
    for kind in ("images", "labels"):
        (tmp_path / kind / "train").rename(tmp_path / kind / splits[0])
    picture(tmp_path / "images" / splits[0] / "b.jpg")
    assert "1 of 2 images have no label file" in read(tmp_path, ["car"]).notes[0]
    picture(tmp_path / "images" / splits[1] / "c.jpg")
    with pytest.raises(UserError, match="holds the splits"):
        read(tmp_path)


@pytest.mark.parametrize("write", [write_coco, write_kitti, write_voc, write_bdd_det_20])
def test_boxes_in_another_scale_do_not_pass_in_silence(tmp_path, write):
    scenes = [Scene("a", [Box("car", (10, 10, 101, 30)), Box("car", (50, 10, 180, 70))])]
    [note] = read(write(tmp_path / "large", scenes), ["car"]).notes
    assert "[50, 10, 180, 70]" in note
    assert "1 of 2 boxes stick out" in note
    with pytest.raises(UserError, match="should be in pixels"):
        read(write(tmp_path / "shares", [Scene("a", [Box("car", (0.1, 0.2, 0.5, 0.9))])]))


@pytest.mark.parametrize("write", [write_bdd_2018, write_bdd_det_20])
def test_bdd_by_the_root_of_its_download(tmp_path, write):
    path = write(tmp_path, ONE_CAR)
    root = next(folder for folder in path.parents if folder.name == "labels").parent
    assert [s.path for s in read(root, format="BDD100K").samples] == [read(path).samples[0].path]
    assert recognise(Source(path=root)) == "bdd100k"


def test_a_fault_in_yolos_names_is_named(tmp_path):
    path = write_yolo(tmp_path, ONE_CAR)
    save(tmp_path / "data.yaml", "names:\n\t0: car")
    with pytest.raises(UserError, match=r"data\.yaml, line 2: not valid YAML"):
        read(path)


def test_a_yolo_label_without_its_image_is_reported(tmp_path):
    path = write_yolo(tmp_path, ONE_CAR)
    lost = save(tmp_path / "labels/train/b.txt", "0 .5 .5 .2 .2")
    assert read(path).problems == [f"{lost}: the image is missing"]
