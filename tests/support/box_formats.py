"""Writes the same synthetic scenes in each detection format, laid out as it is downloaded.

A writer returns the path that a user would name.
"""

import json
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

from data.boxes.formats import read_boxes
from data.dataset import Source

CLASSES = ("car", "person", "truck")
CITYSCAPES_IDS = {"person": 24, "car": 26, "truck": 27}
CORNERS = ("x1", "y1", "x2", "y2")


class Box(NamedTuple):
    name: str
    corners: tuple
    ignored: bool = False


class Scene(NamedTuple):
    stem: str
    boxes: list
    size: tuple = (100, 40)
    attributes: dict = {}


def random_scenes(seed, count=6, *, ignored=False, whole_pixels=False):
    """Boxes lie in separate cells, so that masks can hold them too. The first has every class."""
    rng, scenes = np.random.default_rng(seed), []
    for number in range(count):
        width, height = 4 * int(rng.integers(10, 30)), 2 * int(rng.integers(10, 30))
        cell = np.array([width // 4, height // 2])
        names = [*CLASSES * (number == 0), *rng.choice(CLASSES, rng.integers(6)).tolist()]
        boxes = []
        for order, (name, place) in enumerate(zip(names, rng.permutation(8), strict=False)):
            low = rng.uniform(0, cell / 2 - 1) + cell * divmod(place, 2)
            corners = np.r_[low, low + rng.uniform(2, cell / 2 - 1)].round(0 if whole_pixels else 2)
            is_ignored = ignored and order >= len(CLASSES) * (number == 0) and rng.random() < 0.3
            boxes.append(Box(name, tuple(corners.tolist()), bool(is_ignored)))
        scenes.append(Scene(f"{number:06}", boxes, (width, height)))
    return scenes


def read(path, classes=CLASSES, rename=None, strict=True, **source):
    return read_boxes(Source(path=path, **source), classes, rename or {}, strict=strict)


def boxes_of(sample, classes=CLASSES):
    rows = zip(
        sample.labels, sample.boxes.astype(float).round(2).tolist(), sample.crowd, strict=True
    )
    return sorted(Box(classes[label], tuple(box), bool(crowd)) for label, box, crowd in rows)


def picture(path, size=(100, 40), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.effect_noise(size, 50).convert("RGB").save(path, **options)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = (
        content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
    )
    path.write_text(text, "utf-8")
    return path


def write_coco(root, scenes):
    names = sorted({box.name for scene in scenes for box in scene.boxes}, reverse=True)
    ids = dict(zip(names, (0, 7, 90, 3, 4), strict=False))
    images, annotations = [], []
    for number, (stem, boxes, (width, height), attributes) in enumerate(scenes):
        picture(root / f"train2017/{stem}.jpg", (width, height))
        entry = {"id": 3 * number, "file_name": f"{stem}.jpg", "width": width, "height": height}
        images.append(entry | attributes)
        for name, (x1, y1, x2, y2), ignored in boxes:
            entry = {"id": len(annotations), "image_id": 3 * number, "category_id": ids[name]}
            annotations.append(
                entry | {"bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": int(ignored)}
            )
    categories = [{"id": key, "name": name} for name, key in ids.items()]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return save(root / "annotations/instances_train2017.json", document)


def write_yolo(root, scenes):
    names = sorted({box.name for scene in scenes for box in scene.boxes}, reverse=True)
    for stem, boxes, (w, h), _ in scenes:
        picture(root / f"images/train/{stem}.jpg", (w, h))
        rows = [
            (names.index(name), (x1 + x2) / 2 / w, (y1 + y2) / 2 / h, (x2 - x1) / w, (y2 - y1) / h)
            for name, (x1, y1, x2, y2), _ in boxes
        ]
        save(root / f"labels/train/{stem}.txt", "".join(" ".join(map(str, r)) + "\n" for r in rows))
    save(root / "data.yaml", f"train: images/train\nnames: {names}\n")
    return root / "images/train"


def write_kitti(root, scenes):
    for stem, boxes, size, _ in scenes:
        picture(root / f"training/image_2/{stem}.png", size)
        rows = [
            f"{'DontCare' if ignored else name.title()} 0.00 0 -1.5 {x1} {y1} {x2} {y2} "
            "1.6 1.6 3.8 1.0 1.5 20.0 -1.5\n"
            for name, (x1, y1, x2, y2), ignored in boxes
        ]
        save(root / f"training/label_2/{stem}.txt", "".join(rows))
    return root / "training"


def write_voc(root, scenes):
    for stem, boxes, (width, height), _ in scenes:
        picture(root / f"JPEGImages/{stem}.jpg", (width, height))
        objects = "".join(
            f"<object><name>{escape(name)}</name><difficult>{ignored:d}</difficult>\n"
            "<part><name>car</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax>"
            f"</bndbox></part>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>\n"
            for name, (x1, y1, x2, y2), ignored in boxes
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation>\n<filename>{stem}.jpg</filename>\n{size}\n{objects}</annotation>\n"
        save(root / f"Annotations/{stem}.xml", text)
    return root


def _bdd_frames(root, scenes, split):
    lane = {"category": "lane", "poly2d": [{"vertices": [[1, 2], [3, 4]], "types": "LL"}]}
    for stem, boxes, size, attributes in scenes:
        picture(root / f"images/100k/{split}/{stem}.jpg", size)
        labels = [
            {
                "category": name,
                "attributes": {"occluded": False} | ({"crowd": True} if ignored else {}),
                "box2d": dict(zip(CORNERS, corners, strict=True)),
            }
            for name, corners, ignored in boxes
        ]
        yield {"name": f"{stem}.jpg", "attributes": attributes, "labels": [*labels, lane]}


def write_bdd_2018(root, scenes, split="train"):
    frames = list(_bdd_frames(root, scenes, split))
    return save(root / f"labels/bdd100k_labels_images_{split}.json", frames)


def write_bdd_det_20(root, scenes):
    """It has no lanes, and a frame without objects has no `labels`."""
    frames = list(_bdd_frames(root, scenes, "train"))
    for frame in frames:
        if labels := frame.pop("labels")[:-1]:
            frame["labels"] = labels
    return save(root / "labels/det_20/det_train.json", json.dumps(frames, ensure_ascii=False))


def write_bdd_by_image(root, scenes):
    for frame in _bdd_frames(root, scenes, "train"):
        stem, first = frame["name"][:-4], {"timestamp": 10000, "objects": frame["labels"]}
        document = {"name": stem, "frames": [first], "attributes": frame["attributes"]}
        save(root / f"labels/100k/train/{stem}.json", document)
    return root / "labels/100k/train"


def write_scalabel(root, scenes):
    document = {"frames": list(_bdd_frames(root, scenes, "train")), "config": {}}
    return save(root / "labels/train.json", document)


def _cityscapes_frames(root, scenes, split):
    for scene in scenes:
        city = scene.attributes.get("city", "aachen")
        frame = f"{split}/{city}/{city}_{scene.stem}_000019"
        picture(root / f"leftImg8bit/{frame}_leftImg8bit.png", scene.size)
        yield scene, f"gtFine/{frame}_gtFine"


def write_cityscapes(root, scenes, split="train"):
    for (_, boxes, (width, height), _), name in _cityscapes_frames(root, scenes, split):
        objects = [{"label": "road", "polygon": [[0, 0], [width, 0], [0, height]]}]
        objects.append({"label": "car", "polygon": [[0, 0], [9, 0], [0, 9]], "deleted": 1})
        objects += (
            {
                "label": label + "group" * ignored,
                "polygon": [[x1, y2], [(x1 + x2) / 2, y1], [x2, y2]],
            }
            for label, (x1, y1, x2, y2), ignored in boxes
        )
        document = {"imgHeight": height, "imgWidth": width, "objects": objects}
        save(root / f"{name}_polygons.json", document)
    return root / "gtFine" / split


def write_cityscapes_masks(root, scenes):
    for scene, name in _cityscapes_frames(root, scenes, "train"):
        mask = np.full(scene.size[::-1], 7, np.uint16)  # road
        for number, (label, corners, ignored) in enumerate(scene.boxes):
            x1, y1, x2, y2 = map(int, corners)
            kind = CITYSCAPES_IDS[label]
            mask[y1:y2, x1:x2] = kind if ignored else 1000 * kind + number
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(root / f"{name}_instanceIds.png")
    return root / "gtFine/train"


WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "kitti": write_kitti,
    "voc": write_voc,
    "bdd100k 2018": write_bdd_2018,
    "bdd100k det_20": write_bdd_det_20,
    "bdd100k by image": write_bdd_by_image,
    "bdd100k scalabel": write_scalabel,
    "cityscapes": write_cityscapes,
    "cityscapes-masks": write_cityscapes_masks,
}
"""Each name starts with that of the format."""
