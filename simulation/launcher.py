"""Runs jobs through `flwr run` on a SuperLink of its own, or in this process."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.logs import log
from server_app.jobs import Job, Mailbox, Outcome
from server_app.runner import run_experiment, undisturbed
from server_app.superlinks import free_port, last_words
from server_app.transport import InProcess, WorkerLost
from simulation import guardian, stage
from simulation.plan import Plan

RESUBMISSIONS = 2
"""After a dead worker, while no round gets finished in between."""
_FLOWER_LOG = "flower.log"


def run_in_process(jobs: Sequence[Job]) -> Generator[Outcome, None, None]:
    """Without Flower or Ray."""
    for experiment, folder in jobs:
        outcome = None
        try:
            with undisturbed():
                run_experiment(experiment, folder, InProcess)
        except (UserError, RunFailed) as failure:
            outcome = failure
        yield outcome


def run_through_flower(jobs: Sequence[Job], plan: Plan) -> Generator[Outcome, None, None]:
    """Each job's outcome, in order. Ray starts once, and again only after a worker has died."""
    waiting, losses, last_rounds = list(jobs), 0, None
    while waiting:
        with closing(_submit(waiting.copy(), plan)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, WorkerLost):
                    rounds = (len(waiting), waiting[0][1].checkpoints.rounds())
                    losses, last_rounds = (losses + 1 if rounds == last_rounds else 1), rounds
                    if losses <= RESUBMISSIONS:
                        log.warning("%s; starting Ray again", outcome)
                        break
                    waiting[0][1].record_failure(outcome)
                waiting.pop(0)
                yield outcome
                if not waiting or isinstance(outcome, WorkerLost):
                    break


def _submit(jobs: Sequence[Job], plan: Plan) -> Generator[Outcome, None, None]:
    # Ray puts its sockets in this folder, and their paths must be short.
    folder = Path(tempfile.mkdtemp(prefix="fedsilo-", dir="/tmp"))
    try:
        mailbox = Mailbox(folder)
        mailbox.post(jobs)
        with _flower(folder, plan) as process:
            while process.poll() is None:
                yield from mailbox.outcomes(log)
                time.sleep(0.05)
            yield from mailbox.outcomes(log)
            lost = WorkerLost(f"Flower stopped early: {last_words(folder / _FLOWER_LOG)}")
        yield lost
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _flower(folder: Path, plan: Plan) -> Iterator[subprocess.Popen[bytes]]:
    port = free_port()
    stage.copy_app(folder / "app")
    environment = stage.private_environment(folder, port)
    arguments = [str(folder / "app"), stage.CONNECTION, "--stream", "-c", f'jobs="{folder}"']
    arguments += ["--federation-config", plan.federation_config()]
    with (folder / _FLOWER_LOG).open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", guardian.__file__, str(folder), str(port), *arguments],
            cwd=environment["HOME"],  # Ray puts this folder first on its workers' import path
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        process.communicate()
        guardian.end_session(process.pid)  # in case the guardian itself was killed
