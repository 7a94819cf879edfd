"""Runs every arm of a comparison with every seed, and writes its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsilo_core.errors import UserError
from fedsilo_core.files import FORMAT, check_format, read_json, write_json
from server_app.mailbox import Job, Outcome
from server_app.report.comparison_page import comparison_page
from server_app.report.ranking import Ranking
from server_app.report.records import COMPLETED, Arm, RunRecord
from server_app.report.run_page import warn_of_missing
from server_app.run_folder import RunFolder
from simulation.arms import Design
from simulation.preflight import check_arms
from simulation.results import arm_records, run_records, write_csv
from simulation.schedules import on_first_schedule
from simulation.simulate import simulate

_MARKER = "comparison.json"


@dataclass(frozen=True)
class Comparison:
    folder: Path
    ranking: Ranking

    @property
    def results(self) -> list[dict[str, Any]]:
        """The rows of `results.csv`."""
        return run_records(self.ranking, self.folder)

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [row for row in self.results if row["status"] != COMPLETED]

    @property
    def report(self) -> Path:
        return RunFolder(self.folder).report_file


def run_comparison(
    designs: Sequence[Design], seeds: int, out: Path, *, in_process: bool, ray_address: str | None
) -> Comparison:
    """Seed by seed, so that an interrupted comparison has whole pairs to show."""
    _require_own_folder(out)
    with RunFolder(out).locked():
        write_json(out / _MARKER, {"format": FORMAT})
        jobs = on_first_schedule([_job(d, number, out) for number in range(seeds) for d in designs])
        by_arm = [jobs[first :: len(designs)] for first in range(len(designs))]
        check_arms(
            design
            for design, own in zip(designs, by_arm, strict=True)
            if not all(run.is_finished(run.reconcile(experiment)) for experiment, run in own)
        )
        outcomes: dict[Path, Outcome] = {}
        try:
            results = simulate(jobs, in_process=in_process, ray_address=ray_address)
            outcomes = {run.path: result for (_, run), result in zip(jobs, results, strict=True)}
        finally:
            arms = [_arm(d, own, outcomes) for d, own in zip(designs, by_arm, strict=True)]
            comparison = Comparison(out, Ranking(arms))
            _write(comparison)
    return comparison


def _job(design: Design, number: int, out: Path) -> Job:
    seed = design.experiment.seed + number
    folder = RunFolder(out / "runs" / design.folder_name / f"seed-{seed}")
    return design.experiment.changed({"seed": seed}), folder


def _require_own_folder(out: Path) -> None:
    if (marker := out / _MARKER).exists():
        check_format(read_json(marker).get("format"), marker)
    elif RunFolder(out).holds_files():
        raise UserError(f"{out} is not empty and not a comparison's folder; choose another")


def _arm(design: Design, jobs: Sequence[Job], outcomes: dict[Path, Outcome]) -> Arm:
    runs = [RunRecord.read(run, experiment, outcomes.get(run.path)) for experiment, run in jobs]
    return Arm(design.name, runs, design.settings, design.baseline)


def _write(comparison: Comparison) -> None:
    try:
        write_csv(comparison.folder / "results.csv", comparison.results)
        write_csv(comparison.folder / "ranking.csv", arm_records(comparison.ranking))
    except OSError as error:
        raise UserError(
            f"cannot write {error.filename}: {error.strerror}. The runs are safe; run again"
        ) from None
    try:
        comparison.report.unlink(missing_ok=True)
        comparison_page(comparison.ranking, comparison.folder).save(comparison.report)
    except Exception as error:
        warn_of_missing(str(comparison.report), error)
