"""Results as tables in the terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table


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
        Console(markup=False, emoji=False, highlight=False).print(table)
