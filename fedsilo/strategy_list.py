"""The built-in strategies, as `fedsilo strategies` shows them."""

import json
from collections.abc import Iterable

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from fedsilo_core.settings import Settings
from models.registry import task_class, task_folders
from strategies.base import Needs, Strategy
from strategies.registry import BUILT_IN, strategy_class


def print_strategies() -> None:
    """Each with its needs, what a site sends, and its options with their defaults."""
    console = Console(markup=False, emoji=False, highlight=False)

    def show(title: str, rows: Iterable[tuple[str, str]]) -> None:
        table = Table.grid(padding=(0, 2))
        table.add_column(min_width=22, no_wrap=True)
        for row in rows:
            table.add_row(*row)
        console.print(title, style="bold")
        console.print(Padding(table, (0, 0, 1, 2), expand=False))

    common = Strategy.Options.model_fields
    for name in BUILT_IN:
        kind = strategy_class(name)
        facts = [("needs", _in_words(kind(kind.Options()).needs)), ("a site sends", kind.sends)]
        show(f"{name}: {kind.__doc__}", facts + _options(kind.Options, skip=common))
    show("Options go in [strategy-options]. Every strategy has:", _options(Strategy.Options))
    console.print('Your own strategy is named like this: strategy = "my_rule.py:MyRule"')


def _options(options: type[Settings], skip: Iterable[str] = ()) -> list[tuple[str, str]]:
    return [
        (
            f"{field.alias}" + f" = {json.dumps(field.default)}" * (field.default is not None),
            field.description or "",
        )
        for name, field in options.model_fields.items()
        if name not in skip
    ]


def _in_words(needs: Needs) -> str:
    tasks = list(task_folders())
    able = [task for task in tasks if issubclass(task_class(task), needs.protocol or object)]
    wanted = {
        f"the task {' or '.join(able)}": able != tasks,
        "unlabelled target images": needs.target,
        "BatchNorm layers that train": needs.norm_layers,
        f"{needs.sites} sites or more": needs.sites > 1,
        "a server that runs the model": needs.server_device,
        "each site's update by itself": needs.single_updates,
    }
    return "; ".join(words for words, applies in wanted.items() if applies) or "nothing more"
