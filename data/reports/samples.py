"""An image with its report, how they are counted, and how some are held out."""

from dataclasses import dataclass, replace

from data.dataset import Dataset, Sample
from data.partition import notes_on_groups
from fedsilo_core.errors import UserError
from fedsilo_core.seeds import derive_seed


@dataclass(frozen=True, eq=False)
class ReportSample(Sample):
    """Its `group` is the patient, else the study, else the image."""

    report: str
    normal: bool | None
    """None when the data does not say."""
    study: str = ""

    def label_names(self) -> list[str]:
        return ["normal" if self.normal else "abnormal"]


def count(samples: list[ReportSample]) -> dict[str, int]:
    """The images of one study share one report."""
    return {
        "images": len(samples),
        "reports": len({(s.group, s.study or s.path, s.report) for s in samples}),
        "patients": len({s.group for s in samples}),
        "normal": sum(bool(sample.normal) for sample in samples),
    }


def split_by_group(
    dataset: Dataset[ReportSample], share: float
) -> tuple[Dataset[ReportSample], Dataset[ReportSample]]:
    """Training and validation data, the latter with `share` of the patients and at least one.

    The choice depends on their identifiers alone. Drops and problems stay with the first half.
    """
    groups = sorted({s.group for s in dataset.samples}, key=lambda g: derive_seed("split", g))
    if len(groups) < 2:
        raise UserError("the images of one patient cannot be split; give the site a `val` table")
    held_out = set(groups[: min(max(round(share * len(groups)), 1), len(groups) - 1)])
    train = [sample for sample in dataset.samples if sample.group not in held_out]
    val = [sample for sample in dataset.samples if sample.group in held_out]
    unnamed = notes_on_groups(dataset.samples)
    unit = "groups" if unnamed else "patients"
    note = f"held out {len(held_out)} of {len(groups)} {unit} for validation"
    notes = [*dataset.notes, note, *unnamed]
    return (
        replace(dataset, samples=train, counts=dataset.counts | count(train), notes=notes),
        Dataset(val, dict.fromkeys(dataset.counts, 0) | count(val), recount=count),
    )
