"""How the launcher hands runs to the ServerApp, and hears back. Flower's own status says little."""

import itertools
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import read_json, write_json
from server_app.experiment import Experiment
from server_app.run_folder import RunFolder
from server_app.transport import WorkerLost

Job = tuple[Experiment, RunFolder]
Outcome = UserError | RunFailed | None
_FAILURES = {kind.__name__: kind for kind in (UserError, WorkerLost, RunFailed)}


class Seat(NamedTuple):
    """The server's part of the resource plan."""

    clients: int | None
    """A limit on the sites at work, where Flower has more workers than the plan."""
    card: int | None


class Mailbox(logging.Handler):
    """A private folder: the jobs go in, and log lines and outcomes come out."""

    def __init__(self, folder: Path) -> None:
        super().__init__(logging.INFO)
        self._folder = folder
        self._events = folder / "events.jsonl"
        self._posted = self._heard = 0

    def post(self, job: Job, seat: Seat) -> None:
        self._events.touch()
        write_json(self._job_file(self._posted), [job[0].dump(), str(job[1].path), seat])
        self._posted += 1

    def jobs(self) -> Iterator[tuple[Job, Seat]]:
        """Waits for each. There is no last one: the launcher ends the process."""
        for file in map(self._job_file, itertools.count()):
            while not file.exists():
                time.sleep(0.02)
            settings, out, seat = read_json(file)
            yield (Experiment.parse(settings), RunFolder(Path(out))), Seat(*seat)

    def emit(self, record: logging.LogRecord) -> None:
        self._append(level=record.levelno, text=record.getMessage())

    def report(self, outcome: Outcome) -> None:
        """Ends the job under way."""
        kind = next((name for name, kind in _FAILURES.items() if isinstance(outcome, kind)), None)
        self._append(outcome=kind, text=str(outcome))

    def outcomes(self, log: logging.Logger, label: str = "") -> Iterator[Outcome]:
        """Those that are new. The log lines between them go to `log`, after `label`."""
        with self._events.open("rb") as file:
            file.seek(self._heard)
            while (line := file.readline()).endswith(b"\n"):
                self._heard += len(line)
                event = json.loads(line)
                if "level" in event:
                    log.log(event["level"], "%s%s", label, event["text"])
                else:
                    yield event["outcome"] and _FAILURES[event["outcome"]](event["text"])

    def _job_file(self, number: int) -> Path:
        return self._folder / f"job-{number}.json"

    def _append(self, **event: Any) -> None:
        with self._events.open("a") as file:
            file.write(json.dumps(event) + "\n")
