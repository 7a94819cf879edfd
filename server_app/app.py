"""The Flower ServerApp."""

import functools
import logging
import os
import sys
from pathlib import Path

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.logs import PrintableFormat, log, logging_to
from server_app.experiment_file import load_experiment
from server_app.grid import GridTransport
from server_app.mailbox import Mailbox, Seat
from server_app.run_folder import RunFolder, new_run_path
from server_app.runner import run_experiment
from server_app.transport import WorkerLost

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = {key: str(value) for key, value in context.run_config.items()}
    if config["jobs"]:
        _serve_launcher(grid, Mailbox(Path(config["jobs"])))
    else:
        _run_bare(grid, config["experiment"], config["out"])


def _serve_launcher(grid: Grid, mailbox: Mailbox) -> None:
    with logging_to(mailbox):
        for (experiment, folder), seat in mailbox.jobs():
            _keep_to(seat, experiment.resources.cpus_per_client or 1)
            try:
                connect = functools.partial(GridTransport, grid, clients=seat.clients)
                run_experiment(experiment, folder, connect)
                mailbox.report(None)
            except (UserError, RunFailed) as failure:
                mailbox.report(failure)
                if isinstance(failure, WorkerLost):
                    return


def _keep_to(seat: Seat, threads: int) -> None:
    """The server computes while the sites wait, so it takes one client's threads."""
    torch.set_num_threads(threads)
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    if seat.card is not None and torch.cuda.is_available():
        torch.cuda.set_device(seat.card)


def _run_bare(grid: Grid, name: str, out: str) -> None:
    """Relative paths start from the folder in which the SuperLink was first started."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(logging.INFO)
    handler.setFormatter(PrintableFormat())
    folder = RunFolder(Path(out).resolve() if out else new_run_path(name))
    with logging_to(handler):
        try:
            experiment = load_experiment(name, {}, folder.path)
            log.info("running %s in %s", name, folder.path)
            run_experiment(experiment, folder, functools.partial(GridTransport, grid))
        except (UserError, RunFailed) as failure:
            log.error("error: %s", failure)
            # Flower marks a run as failed only if the app raises.
            raise RuntimeError("the run failed; the cause is above") from None
        log.info("the results are in %s", folder.path)
