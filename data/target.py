"""The target's unlabelled images: a folder, or those that an annotation file or table selects."""

from dataclasses import replace

from data import reports
from data.boxes.formats import read_boxes
from data.browsing import require_present
from data.dataset import Dataset, Sample, Source
from data.images import read_unlabelled
from fedsilo_core.files import naming_unreadable


@naming_unreadable()
def read_target(source: Source, *, strict: bool = True) -> Dataset[Sample]:
    """Any labels are dropped here, so that training cannot see them."""
    require_present(source)
    if source.path.is_dir() and not (source.where or source.format or source.images):
        return read_unlabelled(source.path, strict=strict)
    listed: Dataset = (
        reports.read_reports(source, strict=strict)
        if reports.recognise(source)
        else read_boxes(source, (), {}, strict=strict)
    )
    samples = [Sample(sample.path, sample.group, origin=sample.origin) for sample in listed.samples]
    unlabelled = Dataset[Sample]().subset(samples)
    return replace(unlabelled, problems=listed.problems, notes=listed.notes, skipped=listed.skipped)
