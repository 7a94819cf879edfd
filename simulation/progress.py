"""A run's live progress: its messages, and each site's round, step and loss."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from client_app.messages import TRAIN
from client_app.site_folder import PROGRESS
from fedsilo_core.logs import logging_to
from server_app.mailbox import Job
from simulation.terminal import FRAMES_A_SECOND, ProgressBar


class Display(logging.Handler):
    def __init__(self, bar: ProgressBar) -> None:
        super().__init__(logging.INFO)
        self._bar = bar
        self._job: Job | None = None
        self._since = time.time()

    def follow(self, job: Job) -> None:
        if job is not self._job:
            self._job, self._since = job, time.time()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._bar.say(f"warning: {record.getMessage()}", "yellow")
        else:
            self._bar.say(record.getMessage())

    def redraw(self) -> None:
        if not ((job := self._job) and (sites := self._read(job))):
            return
        experiment, folder = job
        steps = experiment.local_steps
        site, now = list(sites.items())[-1]
        this_round = [at for at in sites.values() if at["round"] == now["round"]]
        trained = sum(at["step"] if at["verb"] == TRAIN else steps for at in this_round)
        done = (now["round"] - 1 + trained / steps / len(experiment.sites)) / experiment.rounds
        text = f"round {now['round']}/{experiment.rounds}  {site}  "
        text += f"step {now['step']}/{steps}" if now["verb"] == TRAIN else "scoring"
        if now["loss"] is not None:
            text += f"  loss {now['loss']:.3f}"
        self._bar.show(text, done, folder.path)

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
    bar, stop = ProgressBar(), threading.Event()
    display = Display(bar)

    def animate() -> None:
        while not stop.wait(1 / FRAMES_A_SECOND):
            display.redraw()

    thread = threading.Thread(target=animate, daemon=True)
    with logging_to(display), bar:
        thread.start()
        try:
            yield display
        finally:
            stop.set()
            thread.join()
