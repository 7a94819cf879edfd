"""Splits one data set into simulated silos. A group, such as a patient, is never cut.

Every silo reads the whole index and finds its own part, so the split must depend on the data and
the settings alone: not on the order of the rows, nor on the seed of a run.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from data.dataset import RESERVED_NAME, Dataset, Sample, SiteData, folded
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.seeds import derive_seed, generator
from fedsilo_core.settings import Count, Positive, Settings, Share, Whole

MOST_SITES = 500
_UNKNOWN = "unknown"
Groups = dict[str, list[Sample]]
Homes = dict[str, str]
"""Each group's silo."""
Parts = dict[str, tuple[Dataset[Any], Dataset[Any] | None]]
"""Each silo's training and validation data."""


class Split(Settings):
    method: Literal["even", "dirichlet", "column"] = "even"
    sites: Annotated[Count, Field(le=MOST_SITES)] | None = None
    alpha: Positive = 0.5
    """Dirichlet's concentration: the smaller, the more each label gathers in a few silos."""
    column: str | None = None
    """Names the silo, or with `dirichlet` the label to skew."""
    val_share: Annotated[Share, Field(lt=1)] = 0.15
    """The groups that each silo holds out, where no validation data is given."""
    seed: Whole = 0

    @model_validator(mode="after")
    def _method_has_its_settings(self) -> Self:
        if self.method == "column" and (not self.column or self.sites):
            raise ValueError("the method 'column' needs `column`, which also decides `sites`")
        if self.method != "column" and not self.sites:
            raise ValueError('give the number of `sites`, or method = "column"')
        return self


class Partition(Split, SiteData):
    """The table `[partition]`."""

    def refuse_unused_settings(self) -> None:
        """For the table as it was written: a resolved one spells out every default."""
        if self.column and self.method == "even":
            raise UserError(
                '[partition]: an even split ignores `column`; set method = "column" or "dirichlet"'
            )
        if "alpha" in self.model_fields_set and self.method != "dirichlet":
            raise UserError(
                f"[partition]: `alpha` is for the method 'dirichlet', not '{self.method}'"
            )


def notes_on_groups(samples: Sequence[Sample]) -> list[str]:
    """Says so where a table names no patient, whom a split may then cut."""
    unnamed = [sample for sample in samples if sample.attributes.get("patient") == ""]
    if not unnamed:
        return []
    units = {"study" if sample.attributes.get("study") else "image" for sample in unnamed}
    return [
        f"{len(unnamed)} of {len(samples)} images have no `patient`, so they are split by "
        f"{' or '.join(sorted(units, reverse=True))}, and one patient may be on both sides"
    ]


def split_into_silos(train: Dataset[Any], val: Dataset[Any] | None, split: Split) -> Parts:
    """Every silo has training images. A group in both sets has the same silo in both."""
    notes = notes_on_groups(train.samples)
    trained = _by_group(train.samples, split.seed)
    scored = _by_group(val.samples if val else [], split.seed)
    scored = {group: samples for group, samples in scored.items() if group not in trained}
    if split.method == "column":
        homes = _by_column(trained, scored, _column(train, split), notes)
    else:
        homes = _dealt(trained, scored, split, train, notes)

    parts: Parts = {}
    for name in sorted({homes[group] for group in trained}):
        own = [group for group in trained if homes[group] == name]
        count = 0 if val or not split.val_share else max(round(split.val_share * len(own)), 1)
        own.sort(key=lambda group: derive_seed(split.seed, "validation", group))
        held_out = set(own[: min(count, len(own) - 1)])
        samples = [sample for sample in train.samples if homes[sample.group] == name]
        held = [sample for sample in samples if sample.group in held_out]
        held += [s for s in (val.samples if val else []) if homes.get(s.group) == name]
        kept = [sample for sample in samples if sample.group not in held_out]
        parts[name] = train.subset(kept), train.subset(held) if held else None

    first = next(iter(parts.values()))[0]  # says once what concerns the whole data set
    first.problems = train.problems + (val.problems if val else [])
    first.omissions = train.omissions + (val.omissions if val else [])
    first.notes = train.notes + (val.notes if val else []) + notes
    return parts


def _by_group(samples: Iterable[Sample], seed: int) -> Groups:
    """In a shuffled order. File names seed it where they can, so that moved data splits alike."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)

    def place(group: str) -> tuple[int, str]:
        return derive_seed(seed, min(sample.path.name for sample in groups[group])), group

    return {group: groups[group] for group in sorted(groups, key=place)}


def _dealt(
    trained: Groups, scored: Groups, split: Split, train: Dataset[Any], notes: list[str]
) -> Homes:
    """Label skew as in Hsu et al. 2019 and Li et al. 2022: a label's shares are Dir(α)."""
    count = split.sites or 1
    if len(trained) < count:
        raise UserError(
            f"[partition]: {len(trained)} patients or single images cannot fill {count} sites"
        )
    groups = trained | scored
    labels = dict.fromkeys(groups, "")
    shares = {"": np.full(count, 1 / count)}
    if split.method == "dirichlet":
        labels = _labels(groups, split.column and _column(train, split))
        shares = {
            label: generator(split.seed, "shares", label).dirichlet([split.alpha] * count)
            for label in set(labels.values())
        }
        if len(shares) == 1:
            notes.append("[partition]: all images have one label, so only the silos' sizes vary")

    homes: Homes = {}
    for half in (trained, scored):
        silos: list[list[str]] = [[] for _ in range(count)]
        for label, share in sorted(shares.items()):
            members = [group for group in half if labels[group] == label]
            room = share * sum(len(half[group]) for group in members)
            for group in sorted(members, key=lambda group: -len(half[group])):
                silos[emptiest := int(room.argmax())].append(group)
                room[emptiest] -= len(half[group])
        for silo in silos:
            if not silo and len(fullest := max(silos, key=len)) > 1:
                silo.append(fullest.pop())
        for number, silo in enumerate(silos, 1):
            homes |= dict.fromkeys(silo, f"site-{number:0{len(str(count))}}")
    return homes


def _labels(groups: Groups, column: str | None) -> dict[str, str]:
    """Each group's rarest label: the commonest would be the same for most crowded images."""
    found = {
        group: {
            label
            for sample in samples
            for label in ([_cell(sample, column)] if column else sample.label_names())
        }
        for group, samples in groups.items()
    }
    spread = Counter(label for labels in found.values() for label in labels)
    return {
        group: min(labels, key=lambda label: (spread[label], label), default="")
        for group, labels in found.items()
    }


def _by_column(trained: Groups, scored: Groups, column: str, notes: list[str]) -> Homes:
    values, mixed = {}, 0
    for group, samples in (trained | scored).items():
        votes = Counter(_cell(sample, column) for sample in samples)
        values[group] = min(votes, key=lambda value: (not value, -votes[value], value))
        mixed += len(votes.keys() - {""}) > 1
    names = _site_names(sorted({values[group] for group in trained}))
    if len(names) > MOST_SITES:
        raise UserError(f"[partition]: '{column}' has {len(names)} values, too many for sites")
    if mixed:
        notes.append(
            f"[partition]: {mixed} patients have several values of '{column}'; each stays whole, "
            "in the silo of most of their images"
        )
    if strays := sorted(set(values.values()) - names.keys()):
        notes.append(f"[partition]: no silo validates on '{strays[0]}', as none trains on it")
    return {group: names[value] for group, value in values.items() if value in names}


def _site_names(values: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for value in values:
        stem = re.sub(r"[^\w .-]+", "-", value)[:56].strip(" .-") or _UNKNOWN
        candidates = (stem if n == 1 else f"{stem}-{n}" for n in range(1, len(values) + 2))
        taken = {RESERVED_NAME, *names.values()}
        names[value] = next(name for name in candidates if name not in taken)
    return names


def _column(dataset: Dataset[Any], split: Split) -> str:
    column = (split.column or "").strip().lower()
    known = {name for sample in dataset.samples for name in sample.attributes}
    if not known:
        raise UserError("[partition]: this data has no columns or attributes to split by")
    if column not in known:
        raise UserError(f"[partition]: {unknown_name('column', column, known)}")
    return column


def _cell(sample: Sample, column: str) -> str:
    return folded(sample.attributes.get(column, ""))
