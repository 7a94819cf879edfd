"""What all commands show alike: progress on standard error, and tables on standard output."""

import datetime
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from fedsilo_core.logs import printable

FRAMES_A_SECOND = 4
_SECONDS_BETWEEN_LINES = 15
_ANY_WIDTH = 10_000


class ProgressBar:
    """A context. Where there is no terminal to redraw, it prints a line now and then."""

    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            refresh_per_second=FRAMES_A_SECOND,
            transient=True,
            redirect_stdout=False,
        )
        self._row = self._bar.add_task("starting", total=1)
        self._last_line = time.monotonic()
        self._first: tuple[object, float, float] | None = None

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, text: str, done: float, work: object = None) -> None:
        """`done` is a share of `work`, whose pace so far gives the time left."""
        now = time.monotonic()
        if not self._first or self._first[0] != work:
            self._first = work, now, done
        _, started, done_then = self._first
        if done > done_then:
            left = (now - started) / (done - done_then) * (1 - done)
            text += f"  {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(self._row, completed=done, description=printable(text))
        if not self._console.is_terminal and now > self._last_line + _SECONDS_BETWEEN_LINES:
            self.say(text)

    def say(self, text: str, style: str | None = None) -> None:
        """A line that stays, above the bar."""
        self._console.print(printable(text, keep="\n"), style=style)
        self._last_line = time.monotonic()


def print_table(table: Table) -> None:
    """At its full width: a narrow terminal may wrap a line, but no figure is cut short."""
    Console(markup=False, emoji=False, highlight=False, width=_ANY_WIDTH).print(table)
