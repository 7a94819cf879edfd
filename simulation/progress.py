"""Live progress on standard error: messages, and each site's round, step, loss and time left."""

import contextlib
import datetime
import json
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from client_app.messages import TRAIN
from client_app.site_folder import PROGRESS
from fedsilo_core.logs import logging_to
from server_app.jobs import Job

_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 15  # where there is no terminal to redraw


class Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self.bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )
        self._row = self.bar.add_task("starting", total=1)
        self._job: Job | None = None
        self._last_line = time.monotonic()
        self._since = time.time()
        self._first: tuple[float, float] | None = None

    def follow(self, job: Job) -> None:
        if job is not self._job:
            self._job, self._since, self._first = job, time.time(), None

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = "warning: " * is_warning + record.getMessage()
        self.console.print(text, style="yellow" if is_warning else None, emoji=False)
        self._last_line = time.monotonic()

    def redraw(self) -> None:
        if not (self._job and (sites := self._read(self._job))):
            return
        experiment = self._job[0]
        steps = experiment.local_steps
        site, now = list(sites.items())[-1]
        this_round = [at for at in sites.values() if at["round"] == now["round"]]
        trained = sum(at["step"] if at["verb"] == TRAIN else steps for at in this_round)
        done = (now["round"] - 1 + trained / steps / len(experiment.sites)) / experiment.rounds
        text = f"round {now['round']}/{experiment.rounds}  {site}  "
        text += f"step {now['step']}/{steps}" if now["verb"] == TRAIN else "scoring"
        if now["loss"] is not None:
            text += f"  loss {now['loss']:.3f}"
        self._first = self._first or (time.monotonic(), done)
        if done > self._first[1]:
            left = (time.monotonic() - self._first[0]) / (done - self._first[1]) * (1 - done)
            text += f"  {datetime.timedelta(seconds=round(left))} left"
        self.bar.update(self._row, completed=done, description=text, refresh=True)
        if self.bar.disable and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self.console.print(text, emoji=False)
            self._last_line = time.monotonic()

    def _read(self, job: Job) -> dict[str, dict[str, Any]]:
        """What each site last wrote in this start; the latest comes last."""
        found = []
        for site in job[0].sites:
            path = job[1].sites / site / PROGRESS
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                found.append((path.stat().st_mtime, site, json.loads(path.read_text())))
        return {site: at for written, site, at in sorted(found) if written >= self._since}


@contextlib.contextmanager
def live_display() -> Iterator[Display]:
    display, stop = Display(), threading.Event()

    def animate() -> None:
        while not stop.wait(_SECONDS_BETWEEN_FRAMES):
            display.redraw()

    thread = threading.Thread(target=animate, daemon=True)
    with logging_to(display), contextlib.nullcontext() if display.bar.disable else display.bar:
        thread.start()
        try:
            yield display
        finally:
            stop.set()
            thread.join()
