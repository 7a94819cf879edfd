"""The one image reader, for training and prediction alike."""

import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from data.dataset import Dataset, Sample
from fedsilo_core.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
CACHE_BYTES = 2**30
_JPEG_END = b"\xff\xd9"
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height


class UnreadableImage(UserError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path = path


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError:
        raise UnreadableImage(path, "the image is missing") from None
    except (OSError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError) as error:
        raise UnreadableImage(path, f"not a readable image ({error})") from None


def read_image(path: Path) -> Tensor:
    """Upright RGB, uint8 [3, H, W]."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _to_eight_bits(np.asarray(image, dtype=np.float32))
        return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


def _to_eight_bits(pixels: np.ndarray) -> Image.Image:
    """Scale by the bits in use: Pillow would clip, and 12-bit scans come in 16-bit files."""
    pixels -= min(pixels.min(), 0)
    bits = max(int(np.ceil(pixels.max())).bit_length(), 1)
    return Image.fromarray((pixels * (255 / (2**bits - 1))).round().astype(np.uint8))


def image_size(path: Path) -> tuple[int, int]:
    """Upright width and height, from the header. A file that was cut short is refused."""
    with _opened(path) as image:
        if image.format == "PNG":
            with Image.open(path) as again:
                again.verify()
        elif not (image.format == "JPEG" and _ends_with(path, _JPEG_END)):
            image.load()
        width, height = image.size
        # A PNG's own `getexif` would decode all its pixels first.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _QUARTER_TURNS
    return (height, width) if turned else (width, height)


def _ends_with(path: Path, ending: bytes) -> bool:
    with path.open("rb") as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending


def find_images(folder: Path) -> list[Path]:
    """All images below a folder, in a fixed order, without hidden files and folders."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(path for path in found if path.suffix.lower() in IMAGE_SUFFIXES)


def read_unlabelled(folder: Path) -> Dataset[Sample]:
    if not folder.is_dir():
        raise UserError(f"{folder}: unlabelled data must be a folder of images")
    dataset: Dataset[Sample] = Dataset()
    for path in find_images(folder):
        try:
            image_size(path)
            dataset.samples.append(Sample(path, group=str(path)))
        except UserError as problem:
            dataset.skip(str(problem))
    dataset.require_usable(folder)
    return dataset


class ImageStore:
    """Decodes and resizes images in parallel, and keeps the latest within a memory budget."""

    def __init__(self, resize: Callable[[Tensor], Tensor], budget: int = CACHE_BYTES) -> None:
        self._resize = resize
        self._free = budget
        self._kept: OrderedDict[Path, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, samples: Sequence[Sample]) -> list[Tensor]:
        """uint8 [3, H, W] on the CPU. They are shared: do not change them in place."""
        paths = [sample.path for sample in samples]
        if all(path in self._kept for path in paths):
            return [self._load(path) for path in paths]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return list(pool.map(self._load, paths))

    def _load(self, path: Path) -> Tensor:
        with self._lock:
            if path in self._kept:
                self._kept.move_to_end(path)
                return self._kept[path]
        image = self._resize(read_image(path))
        with self._lock:
            if self._kept.setdefault(path, image) is image:
                self._free -= image.nbytes
            while self._free < 0:
                self._free += self._kept.popitem(last=False)[1].nbytes
        return image
