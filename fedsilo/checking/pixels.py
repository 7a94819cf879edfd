"""Decodes every image, for what no header shows: damage, blank images and copies."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from data.dataset import Sample
from data.images import UnreadableImage, read_image
from data.overlap import located
from fedsilo.checking.result import CheckedSet
from simulation.terminal import ProgressBar

_MOST_THREADS = 8  # each holds one image at its full size
_IMAGES_A_QUEUE = 512


class _Seen(NamedTuple):
    """All that is kept of an image."""

    digest: bytes = b""
    blank: bool = False
    damage: str = ""


def check_pixels(sets: Sequence[CheckedSet], *, progress: bool) -> list[CheckedSet]:
    """Adds problems, and skips damaged images. Returns the sets that had any of those."""
    paths = list(dict.fromkeys(sample.path for one in sets for sample in one.dataset.samples))
    looks = _look_at_all(paths)
    seen = dict(zip(paths, _with_progress(looks, len(paths)) if progress else looks, strict=True))
    damaged = [one for one in sets if _skip_damaged(one, seen)]
    _report_copies(sets, seen)
    return damaged


def _look_at_all(paths: Sequence[Path]) -> Iterator[_Seen]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for start in range(0, len(paths), _IMAGES_A_QUEUE):
            yield from pool.map(_look_at, paths[start : start + _IMAGES_A_QUEUE])


def _look_at(path: Path) -> _Seen:
    try:
        pixels = read_image(path).permute(1, 2, 0).numpy()
    except UnreadableImage as error:
        return _Seen(damage=str(error))
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return _Seen(digest.digest(), blank=pixels.min() == pixels.max())


def _with_progress(looks: Iterator[_Seen], total: int) -> Iterator[_Seen]:
    with ProgressBar() as bar:
        for done, look in enumerate(looks, 1):
            bar.show(f"decoded {done} of {total} images", done / total)
            yield look


def _skip_damaged(one: CheckedSet, seen: dict[Path, _Seen]) -> bool:
    dataset, kept = one.dataset, []
    for sample in dataset.samples:
        if damage := seen[sample.path].damage:
            dataset.skip(f"{sample.origin}: {damage}" if sample.origin else damage)
            continue
        if seen[sample.path].blank:
            dataset.problems.append(f"{located(sample)}: the image is blank")
        kept.append(sample)
    if len(kept) == len(dataset.samples):
        return False
    dataset.samples, dataset.counts = kept, dataset.counts | dataset.recount(kept)
    return True


def _report_copies(sets: Sequence[CheckedSet], seen: dict[Path, _Seen]) -> None:
    """Training data comes first, so that a copy is reported where it spoils a score."""
    holders: dict[bytes, dict[CheckedSet, Sample]] = defaultdict(dict)
    for one in sorted(sets, key=lambda one: one.split != "train"):
        also_unlabelled = 0
        for sample in one.dataset.samples:
            if seen[sample.path].blank:
                continue
            earlier = holders[seen[sample.path].digest]
            if problem := _copy_problem(one, sample, earlier):
                one.dataset.problems.append(problem)
            also_unlabelled += any(other.split == "unlabelled" for other in earlier)
            earlier.setdefault(one, sample)
        if one.split == "test" and also_unlabelled:
            one.dataset.notes.append(
                f"{also_unlabelled} of these images are also among the unlabelled ones, so the "
                "model may adapt to images that it is scored on"
            )


def _copy_problem(one: CheckedSet, sample: Sample, earlier: dict[CheckedSet, Sample]) -> str | None:
    """Unlabelled images may well be a site's own, so they are compared only among themselves."""
    rivals = [s for s in earlier if s is one or "unlabelled" not in (s.split, one.split)]
    if not rivals:
        return None
    other = min(rivals, key=lambda other: (other.split != "train", other.site != one.site))
    if other.site == one.site and earlier[other].path == sample.path and one.split == "val":
        return None  # `val` is `train`, which is one problem already
    what = "a duplicate"
    if other.split == "train" and one.split != "train":
        what = f"in both training and {'validation' if one.split == 'val' else 'the test set'}"
    where = "" if other is one else f" ({other.name})"
    return f"{located(sample)} is {what}: the same pixels as {earlier[other].path}{where}"
