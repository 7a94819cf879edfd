"""Results as tables in the terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from server_app.report.ranking import Ranking
from server_app.report.records import decimals_for, figure
from simulation.terminal import print_table


def print_final_scores(summary: Mapping[str, Any]) -> None:
    """A row a score, and a column a site. The scores of single classes stay in the summary."""
    final = summary["final"]
    names = dict.fromkeys(name for scores in final.values() for name in scores if "/" not in name)
    title = f"The model of round {summary['model_round']}"
    title += ", on synthetic data" * summary["synthetic_data"]
    table = Table("", box=box.SIMPLE_HEAD, title=title, title_justify="left", min_width=len(title))
    for site in final:
        table.add_column(site, justify="right")
    for name in names:
        values = [scores.get(name) for scores in final.values()]
        table.add_row(name, *(figure(value, decimals_for(values)) for value in values))
    if names:
        print_table(table)


def print_ranking(ranking: Ranking) -> None:
    header, rows = ranking.table()
    is_synthetic = any(arm.runs[0].experiment.demo_data for arm in ranking.arms)
    print(f"Ranked by {ranking.measure}{', on synthetic data' * is_synthetic}.")
    print(f"Differences are from {ranking.reference.name}, paired by seed.")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(name, justify="left" if name in ("Arm", "Verdict") else "right")
    for row in rows:
        table.add_row(*row)
    print_table(table)
    print(ranking.answer())
