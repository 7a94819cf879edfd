"""What all box readers share: matching class names, and checking boxes once, at load."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data.dataset import Dataset, Sample
from fedsilo_core.errors import UserError

_GROUP_KEYS = ("patient", "patient_id", "patientid", "subject_id", "group")


@dataclass(frozen=True, eq=False)
class BoxSample(Sample):
    width: int
    height: int
    boxes: np.ndarray  # float32 [N, 4]: x1, y1, x2, y2 in the upright image's pixels
    labels: np.ndarray  # int64 [N]: positions in the experiment's classes
    crowd: np.ndarray  # bool [N]: regions that count neither as objects nor as background

    def label_names(self) -> list[str]:
        return [str(label) for label in self.labels[~self.crowd]]


def class_key(name: str) -> str:
    """Names match whatever their case, outer spaces or Unicode form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


class BoxIndex:
    """Collects one source's samples under the experiment's classes."""

    def __init__(self, path: Path, classes: Sequence[str], rename: Mapping[str, str]) -> None:
        self.path = path
        self.classes = classes
        self.rename = rename
        self.dataset: Dataset[BoxSample] = Dataset()

    def match_classes(self, names: Iterable[str]) -> dict[str, int]:
        """The label of each of the source's own names that the experiment wants."""
        names = list(names)
        self.classes = self.classes or sorted(names)
        has = f"its classes are: {', '.join(names) or '(none)'}"
        wanted = {class_key(name): label for label, name in enumerate(self.classes)}
        label_of = dict(wanted)
        for old, new in self.rename.items():
            if class_key(new) not in wanted:
                raise UserError(
                    f"`rename` maps '{old}' to '{new}', which is not in `classes` "
                    f"({', '.join(self.classes)})"
                )
            if class_key(old) not in map(class_key, names):
                self.dataset.notes.append(f"{self.path} has no class '{old}' to rename; {has}")
            label_of[class_key(old)] = wanted[class_key(new)]
        labels = {name: label_of[class_key(name)] for name in names if class_key(name) in label_of}
        unheard = [f"'{name}'" for i, name in enumerate(self.classes) if i not in labels.values()]
        if unheard:
            report = f"{self.path} has no class {' or '.join(unheard)}; {has}."
            if not labels:
                raise UserError(f"{report} Map its names with `rename`")
            self.dataset.notes.append(
                f"{report} Such objects count as background here, unless `rename` maps them"
            )
        return labels

    def add(
        self,
        image: Path,
        size: tuple[int, int],
        objects: Sequence[tuple[Sequence[float], int, bool]],
        attributes: Mapping[str, str] | None = None,
    ) -> None:
        """`objects` are (x1 y1 x2 y2, label, crowd). Boxes are clipped; empty ones are dropped."""
        given = np.array([box for box, _, _ in objects], np.float32).reshape(-1, 4)
        boxes = given.clip(0, np.array([*size, *size], np.float32))
        sound = np.isfinite(given).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
        self.dataset.problems += (
            f"{image}: the box {box.tolist()} is flat, inverted or outside the image; left out"
            for box in given[~sound]
        )
        labels = np.array([label for _, label, _ in objects], np.int64)
        crowd = np.array([crowd for _, _, crowd in objects], bool)
        attributes = attributes or {}
        group = next(filter(None, map(attributes.get, _GROUP_KEYS)), str(image))
        kept = boxes[sound], labels[sound], crowd[sound]
        self.dataset.samples.append(BoxSample(image, group, *size, *kept, attributes=attributes))

    def finish(self, strict: bool) -> Dataset[BoxSample]:
        if strict:
            self.dataset.require_usable(self.path)
        self.dataset.samples.sort(key=lambda sample: sample.path)
        self.dataset.counts = count_boxes(self.dataset.samples, self.classes)
        self.dataset.recount = lambda samples: count_boxes(samples, self.classes)
        return self.dataset


def count_boxes(samples: Sequence[BoxSample], classes: Sequence[str]) -> dict[str, int]:
    labels = np.concatenate([np.zeros(0, int), *(s.labels[~s.crowd] for s in samples)])
    totals = np.bincount(labels, minlength=len(classes)).tolist()
    return {"images": len(samples)} | {
        f"boxes/{c}": n for c, n in zip(classes, totals, strict=True)
    }
