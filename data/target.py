"""The target's unlabelled images: a folder, or those that an annotation file or table selects."""

from data import reports
from data.boxes.formats import read_boxes
from data.dataset import Dataset, Sample, Source
from data.images import read_unlabelled


def read_target(source: Source, *, strict: bool = True) -> Dataset[Sample]:
    """Any labels are dropped here, so that training cannot see them."""
    if not source.path.is_file() and not (source.where or source.format):
        return read_unlabelled(source.path, strict=strict)
    listed: Dataset = (
        reports.read_reports(source, strict=strict)
        if reports.recognise(source)
        else read_boxes(source, (), {}, strict=strict)
    )
    samples = [Sample(sample.path, sample.group, origin=sample.origin) for sample in listed.samples]
    return Dataset(samples, problems=listed.problems, skipped=listed.skipped)
