"""What all box readers share: matching class names, and checking boxes at load."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data.dataset import Dataset, Sample, Source, folded
from data.images import image_size
from data.selection import Selection
from fedsilo_core.errors import UserError

DONT_CARE = "DontCare"
"""KITTI's name for a region that is ignored for every class. It means that in any format."""
_EVERY_CLASS, _BACKGROUND = -1, -2
_LEAST_SHARE_INSIDE = 0.9  # polygons and rounding stick out a little
_GROUP_KEYS = ("patient", "patient_id", "patientid", "subject_id", "group", "videoname")

Object = tuple[str, Sequence[float], bool, int]
"""The source's class name; x1, y1, x2, y2; whether it is ignored; its line or entry."""


@dataclass(frozen=True, eq=False)
class BoxSample(Sample):
    width: int
    height: int
    boxes: np.ndarray  # float32 [N, 4]: x1, y1, x2, y2 in the upright image's pixels
    labels: np.ndarray  # int64 [N]: positions in the experiment's classes
    crowd: np.ndarray  # bool [N]: regions that count neither as objects nor as background
    difficult: bool = False
    """Whether those regions are single objects, as VOC's `difficult` ones are."""

    def label_names(self) -> list[str]:
        return [str(label) for label in self.labels[~self.crowd]]


def class_key(name: str) -> str:
    """Names match whatever their case, spare spaces or Unicode form."""
    return folded(name)


def attributes_of(entry: Mapping[str, Any]) -> dict[str, str]:
    """An entry's plain fields, and those in its `attributes`, as text under lower-case names."""
    inner = entry.get("attributes")
    fields = {**entry, **inner} if isinstance(inner, dict) else entry
    plain = str | int | float
    return {k.lower(): str(v).strip() for k, v in fields.items() if isinstance(v, plain)}


class _Image(NamedTuple):
    path: Path
    size: tuple[int, int]
    attributes: Mapping[str, str]
    origin: str
    unit: str
    objects: int


class BoxIndex:
    """Collects one source's objects in flat columns, and makes samples of them all at once."""

    def __init__(self, source: Source, classes: Sequence[str], rename: Mapping[str, str]) -> None:
        self.source, self.classes, self.rename = source, classes, rename
        self.dataset: Dataset[BoxSample] = Dataset()
        self.selection = Selection(source)
        self.in_shares = False
        """Set by a reader whose coordinates are shares of the image."""
        self.difficult = False
        """Set by a reader whose ignored boxes are single objects."""
        self._images: dict[Path, _Image] = {}
        self._kind_of: dict[str, int] = defaultdict(count().__next__)
        self._kinds: list[int] = []
        self._corners = bytearray()  # as doubles: a list of floats would be four times as large
        self._ignored: list[bool] = []
        self._numbers: list[int] = []
        self._asked = set(map(class_key, [*classes, *rename]))

    def declare(self, names: Iterable[str]) -> None:
        """Classes that the source knows, even if it has no box of them."""
        for name in names:
            self._kind_of[name]

    def asks_for(self, name: str) -> bool:
        return not self.classes or class_key(name) in self._asked

    @contextmanager
    def skipping_faults(self) -> Iterator[None]:
        """Around the reading of one sample."""
        try:
            yield
        except UserError as problem:
            self.dataset.skip(str(problem))

    def add(
        self,
        image: Path,
        objects: Sequence[Object],
        origin: str,
        unit: str,
        stated: tuple[float | None, float | None] = (None, None),
        attributes: Mapping[str, str] | None = None,
    ) -> None:
        """`origin` is where the image is described; `unit` is what the objects' numbers count."""
        try:
            width, height = size = image_size(image)
        except UserError as problem:
            raise UserError(f"{problem} (from {origin})") from None
        if (stated := (stated[0] or width, stated[1] or height)) != size:
            raise UserError(
                f"{image} is {width}x{height} when upright, but {origin} says "
                f"{stated[0]:g}x{stated[1]:g}, so its boxes would not fit"
            )
        if image in self._images:
            raise UserError(f"{origin}: a duplicate; {image} has been described before")
        self._images[image] = _Image(image, size, attributes or {}, origin, unit, len(objects))
        if objects:
            names, boxes, ignored, numbers = zip(*objects, strict=True)
            self._kinds.extend(map(self._kind_of.__getitem__, names))
            self._corners += struct.pack(f"{4 * len(boxes)}d", *chain.from_iterable(boxes))
            self._ignored.extend(ignored)
            self._numbers.extend(numbers)

    def finish(self, strict: bool) -> Dataset[BoxSample]:
        dataset = self.dataset
        dataset.notes += self.selection.finish()
        self.classes = classes = self.classes or self._own_classes()
        if self._images:
            dataset.samples = sorted(self._samples(), key=lambda sample: sample.path.parts)
        if strict:
            dataset.require_usable(self.source.path)
        dataset.counts = count_boxes(dataset.samples, classes)
        dataset.recount = lambda samples: count_boxes(samples, classes)
        return dataset

    def _own_classes(self) -> list[str]:
        renamed = {class_key(old): new for old, new in self.rename.items()}
        names = (renamed.get(class_key(name), name.strip()) for name in self._kind_of)
        distinct = {class_key(name): name for name in sorted(names, reverse=True)}
        return [distinct[key] for key in sorted(distinct) if key != class_key(DONT_CARE)]

    def _labels(self) -> list[int]:
        """The label of each of the source's own names."""
        path, names = self.source.path, list(self._kind_of)
        has = f"its classes are: {', '.join(names) or '(none)'}"
        wanted = {class_key(DONT_CARE): _EVERY_CLASS}
        wanted |= {class_key(name): label for label, name in enumerate(self.classes)}
        label_of = dict(wanted)
        for old, new in self.rename.items():
            if class_key(new) not in wanted:
                raise UserError(
                    f"`rename` maps '{old}' to '{new}', which is not in `classes` "
                    f"({', '.join(self.classes)})"
                )
            if class_key(old) not in map(class_key, names):
                self.dataset.notes.append(f"{path} has no class '{old}' to rename; {has}")
            label_of[class_key(old)] = wanted[class_key(new)]
        labels = [label_of.get(class_key(name), _BACKGROUND) for name in names]
        if unheard := [f"'{name}'" for i, name in enumerate(self.classes) if i not in labels]:
            report = f"{path} has no class {' or '.join(unheard)}; {has}."
            if len(unheard) == len(self.classes):
                raise UserError(f"{report} Map its names with `rename`")
            self.dataset.notes.append(
                f"{report} Such objects count as background here, unless `rename` maps them"
            )
        return labels

    def _samples(self) -> Iterator[BoxSample]:
        """Boxes are clipped, and empty ones are dropped. Samples are views of three arrays."""
        images = list(self._images.values())
        owners = np.repeat(np.arange(len(images)), [image.objects for image in images])
        labels = np.array(self._labels(), np.int64)[np.array(self._kinds, np.int64)]
        given = np.frombuffer(self._corners).reshape(-1, 4)
        limits = np.array([image.size * 2 for image in images], np.float32)[owners]
        pixels = given * limits if self.in_shares else given
        boxes = pixels.clip(0, limits).astype(np.float32)
        sound = np.isfinite(given).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        used = labels != _BACKGROUND

        def box_in(row: np.intp) -> str:
            image, corners = images[owners[row]], ", ".join(f"{x:g}" for x in given[row])
            place = f"{image.origin}, {image.unit} {self._numbers[row]}"
            return f"{place}: the box [{corners}] of {image.path.name}"

        self.dataset.problems += (
            f"{box_in(row)} is flat, inverted or outside the image; left out"
            for row in np.flatnonzero(~sound & used)
        )
        if not self.in_shares and boxes.max(initial=0) <= 1 and (boxes[sound] % 1).any():
            raise UserError(f"{box_in(sound.argmax())} should be in pixels, not from 0 to 1")
        with np.errstate(invalid="ignore", over="ignore"):
            cut_off = sound & used & (_areas(boxes) < _LEAST_SHARE_INSIDE * _areas(pixels))
        if cut_off.any():
            self.dataset.notes.append(
                f"{box_in(cut_off.argmax())} is clipped to the image. {cut_off.sum()} of "
                f"{used.sum()} boxes stick out by more than {1 - _LEAST_SHARE_INSIDE:.0%}; if "
                "that is many, the images may have been resized, or the corners be in another order"
            )

        # A region for every class is stored once for each, so that scoring needs no special case.
        everyone, classes = labels == _EVERY_CLASS, len(self.classes)
        copies = np.where(everyone, classes, used) * sound
        rows = np.repeat(np.arange(len(labels)), copies)
        crowd = (np.asarray(self._ignored, bool) | everyone)[rows]
        boxes, labels, owners, everyone = boxes[rows], labels[rows], owners[rows], everyone[rows]
        labels[everyone] = np.resize(np.arange(classes), everyone.sum())

        starts = np.searchsorted(owners, np.arange(len(images) + 1)).tolist()
        for number, (path, size, attributes, origin, _, _) in enumerate(images):
            own = slice(starts[number], starts[number + 1])
            group = next(filter(None, map(attributes.get, _GROUP_KEYS)), str(path))
            arrays = boxes[own], labels[own], crowd[own]
            yield BoxSample(
                path, group, *size, *arrays, self.difficult, attributes=attributes, origin=origin
            )


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def count_boxes(samples: Sequence[BoxSample], classes: Sequence[str]) -> dict[str, int]:
    labels = np.concatenate([np.zeros(0, np.int64), *(sample.labels for sample in samples)])
    crowd = np.concatenate([np.zeros(0, bool), *(sample.crowd for sample in samples)])
    totals = np.bincount(labels[~crowd], minlength=len(classes)).tolist()
    boxes = {f"boxes/{name}": total for name, total in zip(classes, totals, strict=True)}
    return {"images": len(samples)} | boxes
