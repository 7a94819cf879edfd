"""A site's own few files: images of noise, with boxes or with reports."""

import json
import zlib

import numpy as np
import tomli_w
from PIL import Image

WIDTH, HEIGHT = 64, 48


def write_image(path):
    """Each path gets pixels of its own."""
    random = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 100, (HEIGHT, WIDTH), np.uint8)).save(path)


def damage(path):
    """In a way that only decoding shows."""
    whole = path.read_bytes()
    path.write_bytes(whole[:500] + bytes(50) + whole[550:])


def write_coco(path, count, change=lambda document: None):
    """Each image has a car, and every second one a bus."""
    document = {"images": [], "annotations": []}
    document["categories"] = [{"id": 1, "name": "car"}, {"id": 2, "name": "bus"}]
    for n in range(count):
        write_image(path.parent / (name := f"{path.stem}/{n}.png"))
        document["images"].append({"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for kind in range(1, 2 + n % 2):
            box = {"image_id": n, "category_id": kind, "bbox": [10 * kind, 10, 20, 20]}
            document["annotations"].append({"id": len(document["annotations"]), **box})
    change(document)
    path.write_text(json.dumps(document))
    return str(path)


def write_table(path, patients, *more_lines):
    """An image a patient, of whom every second is normal."""
    lines = ["image,patient,report,normal"]
    for n, patient in enumerate(patients):
        write_image(path.parent / (name := f"{path.stem}/{n}.png"))
        lines.append(f"{name},{patient},{['Small effusion.,no', 'Clear lungs.,yes'][n % 2]}")
    path.write_text("\n".join([*lines, *more_lines]), encoding="utf-8")
    return str(path)


def write_toml(path, values):
    path.write_text(tomli_w.dumps(values), encoding="utf-8")
    return path
