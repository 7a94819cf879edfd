"""How the launcher hands runs to the ServerApp, and hears back. Flower's own status says little."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import read_json, write_json
from server_app.experiment import Experiment
from server_app.run_folder import RunFolder
from server_app.transport import WorkerLost

Job = tuple[Experiment, RunFolder]
Outcome = UserError | RunFailed | None
_FAILURES = {kind.__name__: kind for kind in (UserError, WorkerLost, RunFailed)}


class Mailbox(logging.Handler):
    """A private folder: the jobs go in, and log lines and outcomes come out."""

    def __init__(self, folder: Path) -> None:
        super().__init__(logging.INFO)
        self._jobs = folder / "jobs.json"
        self._events = folder / "events.jsonl"
        self._heard = 0

    def post(self, jobs: Sequence[Job]) -> None:
        write_json(self._jobs, [[experiment.dump(), str(run.path)] for experiment, run in jobs])
        self._events.touch()

    def jobs(self) -> list[Job]:
        return [(Experiment.parse(e), RunFolder(Path(out))) for e, out in read_json(self._jobs)]

    def emit(self, record: logging.LogRecord) -> None:
        self._append(level=record.levelno, text=record.getMessage())

    def report(self, outcome: Outcome) -> None:
        """Ends the job under way."""
        kind = next((name for name, kind in _FAILURES.items() if isinstance(outcome, kind)), None)
        self._append(outcome=kind, text=str(outcome))

    def outcomes(self, log: logging.Logger) -> Iterator[Outcome]:
        """Those that are new. The log lines between them go to `log`."""
        with self._events.open("rb") as file:
            file.seek(self._heard)
            while (line := file.readline()).endswith(b"\n"):
                self._heard += len(line)
                event = json.loads(line)
                if "level" in event:
                    log.log(event["level"], "%s", event["text"])
                else:
                    yield event["outcome"] and _FAILURES[event["outcome"]](event["text"])

    def _append(self, **event: Any) -> None:
        with self._events.open("a") as file:
            file.write(json.dumps(event) + "\n")
