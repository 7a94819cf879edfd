"""Time and memory to index synthetic data of the size of BDD100K's training set. Linux only.

python benchmarks/indexing.py FOLDER [--share 0.1] [--stock] [--cold]

The data, about 5 GB, is written once and kept in FOLDER. Each figure comes from a fresh process.
"""

import argparse
import io
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

IMAGES, BOXES, OUTLINES = 70_000, 1_300_000, 650_000  # the last are lanes and drivable areas
SIZE = 1280, 720
CLASSES = ("car", "traffic sign", "traffic light", "person", "truck", "bus", "bike", "rider")
SHARES = (0.56, 0.19, 0.14, 0.07, 0.02, 0.01, 0.005, 0.005)
FILES = {
    "coco": "annotations/instances_train.json",
    "bdd100k": "labels/bdd100k_labels_images_train.json",
}
PICTURES = "images/100k/train"


def frames(share: float) -> Iterator[dict[str, Any]]:
    """With all the fields of the 2018 release."""
    rng, count = np.random.default_rng(0), round(IMAGES * share)
    boxes, outlines = (
        rng.multinomial(round(total * share), np.full(count, 1 / count))
        for total in (BOXES, OUTLINES)
    )
    by_hand = {"manualShape": True, "manualAttributes": True}
    flags = {"occluded": True, "truncated": False, "trafficLightColor": "none"}
    lane = {"laneDirection": "parallel", "laneStyle": "solid", "laneType": "road curb"}
    for number in range(count):
        low = rng.uniform(0, (1100, 600), (boxes[number], 2))
        corners = np.c_[low, low + rng.uniform(4, 110, low.shape)].round(6).tolist()
        labels: list[dict[str, Any]] = [
            {"category": name, "attributes": flags, **by_hand}
            | {"box2d": dict(zip(("x1", "y1", "x2", "y2"), box, strict=True)), "id": number}
            for name, box in zip(
                rng.choice(CLASSES, len(low), p=SHARES).tolist(), corners, strict=True
            )
        ]
        labels += (
            {"category": "lane", "attributes": lane, **by_hand}
            | {"poly2d": [{"vertices": points, "types": "LCCL", "closed": False}], "id": number}
            for points in rng.uniform(0, SIZE, (outlines[number], 4, 2)).round(6).tolist()
        )
        scene = {"weather": "clear", "scene": "city street"}
        scene["timeofday"] = ("daytime", "night")[number % 2]
        name = f"{number:08x}-{rng.integers(2**32):08x}.jpg"
        yield {"name": name, "attributes": scene, "timestamp": 10000, "labels": labels}


def write(root: Path, share: float) -> None:
    for folder in (PICTURES, "labels", "annotations"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    picture = io.BytesIO()
    Image.effect_noise((80, 45), 30).resize(SIZE).convert("RGB").save(picture, "JPEG", quality=35)
    images, annotations = [], []
    with (root / FILES["bdd100k"]).open("wb") as file:
        for number, frame in enumerate(frames(share)):
            (root / PICTURES / frame["name"]).write_bytes(picture.getvalue())
            text = msgspec.json.format(msgspec.json.encode([frame]), indent=4)
            file.write((b"," if number else b"[") + text[1:-2])
            images.append({"id": number, "file_name": frame["name"], "width": 1280, "height": 720})
            for label in (label for label in frame["labels"] if "box2d" in label):
                x1, y1, x2, y2 = (round(value, 2) for value in label["box2d"].values())
                width, height = round(x2 - x1, 2), round(y2 - y1, 2)
                entry = {"id": len(annotations) + 1, "image_id": number, "iscrowd": 0}
                entry |= {"category_id": CLASSES.index(label["category"]) + 1}
                shape = {"bbox": [x1, y1, width, height], "area": round(width * height, 2)}
                outline = {"segmentation": [[x1, y1, x1, y2, x2, y2, x2, y1]]}
                annotations.append(msgspec.Raw(msgspec.json.encode(entry | shape | outline)))
        file.write(b"\n]")
    categories = [{"id": key, "name": name} for key, name in enumerate(CLASSES, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / FILES["coco"]).write_bytes(msgspec.json.encode(document))


def measure(root: Path, form: str, reader: str) -> str:
    """The peak is the whole process's. Every reader starts with torch imported, as a site does."""
    from pycocotools.coco import COCO

    from data.boxes.formats import read_boxes
    from data.dataset import Source

    file, before = root / FILES[form], peak_mib()
    start = clocks()
    with redirect_stdout(io.StringIO()), file.open() as text:
        if reader == "fedsilo":
            loaded: Any = read_boxes(Source(path=file, images=root / PICTURES), CLASSES, {})
        else:
            loaded = COCO(str(file)) if reader == "pycocotools" else json.load(text)
    wall, cpu = clocks() - start
    boxes = {
        "fedsilo": lambda: sum(len(sample.boxes) for sample in loaded.samples),
        "pycocotools": lambda: len(loaded.anns),
        "json.load": lambda: sum("box2d" in label for f in loaded for label in f["labels"]),
    }[reader]()
    return (
        f"{form:8} {file.stat().st_size / 1e6:5.0f} MB  {reader:12} {boxes:9,} boxes {wall:6.2f} s "
        f"({cpu:.2f} s of CPU)  peak {peak_mib():5.0f} MiB, of which imports {before:.0f}"
    )


def measure_headers(root: Path) -> str:
    """The part of the index that the stock readers leave out, and the stock way to do it."""
    from benchmarks.images import pillow_size
    from data.images import find_images, image_size

    paths, parts = find_images(root / PICTURES), []
    for name, size_of in (("fedsilo", image_size), ("Pillow", pillow_size)):
        start = clocks()
        assert all(size_of(path) == SIZE for path in paths)
        parts.append("{} {:.2f} s ({:.2f} s of CPU)".format(name, *clocks() - start))
    return f"{len(paths):,} image headers alone: {', '.join(parts)}"


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def evict(root: Path) -> None:
    """Drops these files from the page cache."""
    os.sync()
    for path in filter(Path.is_file, root.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--share", type=float, default=1.0, help="of 70,000 images")
    parser.add_argument("--stock", action="store_true", help="time pycocotools and json.load too")
    parser.add_argument("--cold", action="store_true", help="read from disk, not from the cache")
    options = parser.parse_args()
    root = options.folder.resolve() / f"share-{options.share:g}"
    if not (root / FILES["coco"]).exists():
        print(f"writing {root}", file=sys.stderr)
        write(root, options.share)
    for form, stock in (("coco", "pycocotools"), ("bdd100k", "json.load")):
        for reader in ("fedsilo", stock) if options.stock else ("fedsilo",):
            if options.cold:
                evict(root)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                print(fresh.submit(measure, root, form, reader).result())
    if options.stock:
        print(measure_headers(root))


if __name__ == "__main__":
    main()
