"""A comparison's figures as CSV: `results.csv` has a row a run, `ranking.csv` a row an arm."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsilo_core.files import write_atomically
from server_app.experiment import TARGET
from server_app.report.ranking import Ranking
from server_app.report.records import Arm, RunRecord, site_mean
from server_app.report.sections import in_order
from simulation.arms import shown

Record = dict[str, Any]
_STARTS_A_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def run_records(ranking: Ranking, folder: Path) -> list[Record]:
    keys = list(dict.fromkeys(key for arm in ranking.arms for key in arm.settings))
    return [
        {key: _plain(arm.settings.get(key)) for key in keys}
        | {"seed": run.experiment.seed, "status": run.status}
        | {"arm": arm.name, "baseline": arm.baseline}
        | {"score": ranking.measure.read(run.final), "megabytes": _megabytes(arm, run)}
        | {"folder": run.folder.path.relative_to(folder).as_posix(), "error": run.error}
        | _scores(run)
        for arm in ranking.arms
        for run in arm.runs
    ]


def arm_records(ranking: Ranking) -> list[Record]:
    return [
        {"rank": s.rank, "arm": s.arm.name, "measure": str(ranking.measure)}
        | {"seeds": len(s.by_seed), "mean": s.mean, "sd": s.spread}
        | {"reference": ranking.reference.name, "difference": s.difference and s.difference.mean}
        | {"margin": s.difference and s.difference.margin, "verdict": s.verdict}
        for s in ranking.standings
    ]


def write_csv(path: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """All text is quoted, so that no other delimiter, such as a semicolon, can start a cell."""
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = [[record.get(column) for column in columns] for record in records]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_never_a_formula, columns))
    writer.writerows(map(_never_a_formula, row) for row in rows)
    write_atomically(path, text.getvalue().encode(errors="replace"))


def _never_a_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_STARTS_A_FORMULA)
    return f"'{cell}" if is_formula else cell


def _plain(value: Any) -> Any:
    return value if value is None or type(value) in (int, float) else shown(value)


def _megabytes(arm: Arm, run: RunRecord) -> float | None:
    """A baseline's messages are an artefact of running it as a federation."""
    return None if arm.baseline or not run.summary else round(run.megabytes(), 3)


def _scores(run: RunRecord) -> Record:
    sites = {site: run.final[site] for site in in_order(run.final) if site != TARGET}
    names = dict.fromkeys(name for scores in sites.values() for name in scores)
    means = {name: site_mean(sites, name) for name in names}
    places = [(TARGET, run.final.get(TARGET, {})), ("mean(sites)", means), *sites.items()]
    return {f"{place}.{name}": value for place, scores in places for name, value in scores.items()}
