"""What a check found. It names files, so it stays where the data is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data.dataset import RESERVED_NAME, Dataset

_BOXES, _DROPPED = "boxes/", "dropped_"


@dataclass(eq=False)
class CheckedSet:
    """One split of a site, or of the target."""

    site: str
    split: str
    path: Path
    dataset: Dataset[Any]

    @property
    def name(self) -> str:
        return f"{self.site} {self.split}"

    @property
    def images(self) -> int:
        return len(self.dataset.samples)

    @property
    def patients(self) -> int:
        return self.dataset.patients

    @property
    def boxes(self) -> dict[str, int]:
        """By class, in the order of the labels. Ignored regions do not count."""
        return self._counts(_BOXES)

    @property
    def problems(self) -> list[str]:
        return self.dataset.problems + self.dataset.omissions

    def dump(self) -> dict[str, Any]:
        counts = self.dataset.counts
        return {
            "images": self.images,
            "patients": self.patients,
            "boxes": self.boxes,
            "reports": counts.get("reports", 0),
            "normal": counts.get("normal", 0),
            "skipped": self.dataset.skipped,
            "dropped": self._counts(_DROPPED),
            "problems": self.problems,
            "notes": self.dataset.notes,
        }

    def _counts(self, prefix: str) -> dict[str, int]:
        counts = self.dataset.counts.items()
        return {name.removeprefix(prefix): n for name, n in counts if name.startswith(prefix)}


@dataclass
class Check:
    task: str | None = None
    """None for a site whose data is of no known format."""
    synthetic: bool = False
    sets: list[CheckedSet] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    """Why training would be refused. Empty if it would start."""
    sheet: Path | None = None

    @property
    def sites(self) -> dict[str, dict[str, CheckedSet]]:
        """By name, then by split: `train` and, if there is one, `val`."""
        names = dict.fromkeys(one.site for one in self.sets if one.site != RESERVED_NAME)
        return {name: self._splits(name) for name in names}

    @property
    def target(self) -> dict[str, CheckedSet]:
        return self._splits(RESERVED_NAME)

    def refuse(self, reason: str) -> None:
        if reason not in self.refusals:
            self.refusals.append(reason)

    def dump(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return {
            "task": self.task,
            "synthetic_data": self.synthetic,
            "sites": {name: _dumped(splits) for name, splits in self.sites.items()},
            "target": _dumped(self.target),
            "refusals": self.refusals,
            "contact_sheet": self.sheet and str(self.sheet),
        }

    def _splits(self, site: str) -> dict[str, CheckedSet]:
        return {one.split: one for one in self.sets if one.site == site}


def _dumped(splits: dict[str, CheckedSet]) -> dict[str, Any]:
    return {split: one.dump() for split, one in splits.items()}
