"""Times the image reader against Pillow's plain path: `python benchmarks/images.py IMAGE...`."""

import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from data.images import image_size, read_image


def pillow_size(path: Path) -> tuple[int, int]:
    """It does not look for the file's end or its orientation, as `image_size` does."""
    with Image.open(path) as image:
        return image.size


def pillow_pixels(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))


def milliseconds(read: Callable[[Path], object], path: Path, calls: int) -> str:
    """The best of seven, in processor time."""
    try:
        times = timeit.repeat(lambda: read(path), timer=time.process_time, repeat=7, number=calls)
    except Image.UnidentifiedImageError:
        return "-"
    return f"{1000 * min(times) / calls:.3g}"


if __name__ == "__main__":
    print("image, size, header ms, Pillow's, decoding ms, Pillow's")
    for path in map(Path, sys.argv[1:]):
        headers = (milliseconds(read, path, 200) for read in (image_size, pillow_size))
        pixels = (milliseconds(read, path, 2) for read in (read_image, pillow_pixels))
        print(path.name, "{} x {}".format(*image_size(path)), *headers, *pixels, sep=", ")
