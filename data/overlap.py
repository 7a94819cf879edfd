"""Keeps what a site trains on out of its validation, where it would flatter the scores."""

from dataclasses import replace
from typing import Any

from data.dataset import Dataset, Sample, SiteData


def apart_from_training(
    val: Dataset[Any], train: Dataset[Any], site: SiteData, *, strict: bool = True
) -> Dataset[Any]:
    """`val`, where a file or a patient that is also in `train` is one more skipped sample."""
    if site.val is None:  # a part that was held out by patient
        return val
    if site.val == site.train:  # a deliberate test of whether the model can learn at all
        problem = f"{site.val.path} is in both training and validation: its scores show only memory"
        return replace(val, problems=[problem, *val.problems])

    files = {_file(sample): sample for sample in train.samples}
    groups = {sample.group: sample for sample in train.samples if _has_named_group(sample)}
    kept, problems = [], []
    for sample in val.samples:
        if other := files.get(_file(sample)):
            what = "the image"
        elif other := groups.get(sample.group):
            what = "the patient (or study, or group) of the image"
        else:
            kept.append(sample)
            continue
        problems.append(
            f"{located(sample)}: {what} is in both training and validation; left out of "
            f"validation. See {located(other)}"
        )
    if not problems:
        return val
    val = replace(
        val,
        samples=kept,
        counts=val.counts | val.recount(kept),
        problems=problems + val.problems,
        skipped=val.skipped + len(problems),
    )
    if strict:
        val.require_usable(site.val.path)
    return val


def located(sample: Sample) -> str:
    """The image, after the file and line that list it."""
    return f"{sample.origin}: {sample.path}" if sample.origin else str(sample.path)


def _file(sample: Sample) -> tuple[int, int, int, int]:
    """The same through any link. Size and time guard against disks without true file numbers."""
    status = sample.path.stat()
    return status.st_dev, status.st_ino or hash(sample.path), status.st_size, status.st_mtime_ns


def _has_named_group(sample: Sample) -> bool:
    """Otherwise its group is the image's name, which another folder may use for another image."""
    return sample.attributes.get("patient") != "" or bool(sample.attributes.get("study"))
