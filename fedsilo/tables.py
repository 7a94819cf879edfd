"""Results as tables in the terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from server_app.report.ranking import Ranking

_ANY_WIDTH = 10_000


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
        values = (scores.get(name) for scores in final.values())
        table.add_row(name, *("-" if value is None else f"{value:#.3g}" for value in values))
    if names:
        _print(table)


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
    _print(table)
    print(ranking.answer())


def _print(table: Table) -> None:
    """At its full width: a narrow terminal may wrap a line, but no figure is cut short."""
    Console(markup=False, emoji=False, highlight=False, width=_ANY_WIDTH).print(table)
