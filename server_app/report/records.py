"""What a report knows of runs: their files, the arms that they form, and the score that ranks."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from models.registry import task_class
from models.task import Scores
from server_app.experiment import TARGET, Experiment
from server_app.run_folder import RunFolder
from server_app.sites import Row

COMPLETED, FAILED, UNFINISHED = "completed", "failed", "unfinished"
BySite = Mapping[str, Scores]


@dataclass(frozen=True)
class RunRecord:
    folder: RunFolder
    experiment: Experiment
    status: str
    error: str
    summary: dict[str, Any]
    """Empty unless the run is completed: an earlier model's scores are not this run's."""
    rows: list[Row]

    @classmethod
    def read(
        cls, folder: RunFolder, experiment: Experiment, failure: Exception | None = None
    ) -> "RunRecord":
        summary, rows = folder.summary(), folder.read_metrics()
        if folder.is_finished(experiment):
            return cls(folder, experiment, COMPLETED, "", summary, rows)
        error = str(failure or summary.get("error", ""))
        return cls(folder, experiment, FAILED if error else UNFINISHED, error, {}, rows)

    @property
    def final(self) -> BySite:
        final: BySite = self.summary.get("final", {})
        return final

    def scores_by_round(self) -> dict[int, BySite]:
        rounds: dict[int, dict[str, Scores]] = defaultdict(dict)
        for row in self.rows:
            rounds[row["round"]][row["site"]] = row.get("scores", {})
        return dict(rounds)

    def megabytes(self, up_to: int | None = None) -> float:
        """To and from all sites, in training and scoring."""
        rows = (row for row in self.rows if up_to is None or row["round"] <= up_to)
        return float(sum(row.get("bytes_down", 0) + row.get("bytes_up", 0) for row in rows) / 1e6)


@dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed."""

    name: str
    runs: Sequence[RunRecord]
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The values of the varied keys."""
    baseline: str = ""

    @property
    def completed(self) -> list[RunRecord]:
        return [run for run in self.runs if run.status == COMPLETED]

    def final(self, site: str, score: str) -> float | None:
        """The mean over seeds."""
        return mean(run.final.get(site, {}).get(score) for run in self.completed)


@dataclass(frozen=True)
class Measure:
    """The task's headline score: on the target if all runs have one, else the mean over sites.

    Where no data defines the headline, it is the task's second.
    """

    score: str
    on_target: bool
    decimals: int

    @classmethod
    def of(cls, runs: Sequence[RunRecord]) -> "Measure":
        task = task_class(runs[0].experiment.task)
        found = [(row["site"], row.get("scores", {})) for run in runs for row in run.rows]
        found += [item for run in runs for item in run.final.items()]
        defined = {name for _, own in found for name, value in own.items() if value is not None}
        score = next(
            (s for s in (task.headline, task.second_headline) if s in defined), task.headline
        )
        values = [(site, value) for site, own in found if (value := own.get(score)) is not None]
        has_target = all(run.experiment.target.test for run in runs)
        on_target = has_target and (not values or any(site == TARGET for site, _ in values))
        return cls(score, on_target, decimals_for(value for _, value in values))

    def __str__(self) -> str:
        return f"{self.score} on the target" if self.on_target else f"{self.score}, mean over sites"

    def read(self, scores: BySite, name: str = "") -> float | None:
        """`name` is another score than the headline, taken from the same place."""
        if self.on_target:
            return scores.get(TARGET, {}).get(name or self.score)
        return site_mean(scores, name or self.score)

    def text(self, value: float | None, sign: str = "") -> str:
        return figure(value, self.decimals, sign)


def site_mean(scores: BySite, name: str) -> float | None:
    """Every site counts once, whatever its size. The target is not a site."""
    return mean(own.get(name) for site, own in scores.items() if site != TARGET)


def mean(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined else None


def decimals_for(values: Iterable[float | None]) -> int:
    """Three digits of the largest, and the same places for all, so that a column lines up."""
    largest = max((abs(value) for value in values if value is not None), default=0)
    return 1 if largest >= 10 else 2 if largest > 1 else 3


def figure(value: float | None, decimals: int, sign: str = "") -> str:
    return "–" if value is None else f"{value:{sign}z.{decimals}f}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
