"""Takes one experiment in one folder to its end, and leaves its true status there."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import DISK_FULL
from fedsilo_core.hardware import is_out_of_memory
from fedsilo_core.logs import LogFile, log, logging_to
from server_app.experiment import Experiment
from server_app.federation import Federation
from server_app.opening import Opening
from server_app.report.run_page import refresh_report
from server_app.run_folder import RunFolder
from server_app.transport import Transport


def run_experiment(
    asked: Experiment, folder: RunFolder, connect: Callable[[Path], Transport]
) -> None:
    """Raises `UserError` or `RunFailed`. `connect` takes the folder of the simulated sites."""
    folder.refuse_if_foreign()  # before the lock file enters it
    with folder.locked():
        experiment = folder.reconcile(asked)
        with _reported(folder):
            if folder.is_finished(experiment):
                log.info("%s is finished already, and stays as it is", folder.path)
                return
            with logging_to(LogFile(folder.log_file), alone=False), _failure_recorded(folder):
                folder.write_experiment(experiment)
                if experiment.demo_data:
                    log.info("this demo's data is synthetic, generated in %s", experiment.demo_data)
                Federation(Opening(experiment, folder, connect(folder.sites))).run()


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Around a run in the caller's process: its threads and random state stay as they were."""
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _reported(folder: RunFolder) -> Iterator[None]:
    """A failed run gets a report too, but Ctrl-C does not wait for one."""
    try:
        yield
    except (UserError, RunFailed):
        refresh_report(folder)
        raise
    refresh_report(folder)


@contextlib.contextmanager
def _failure_recorded(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure = _in_plain_words(error, folder)
        with contextlib.suppress(OSError):
            folder.record_failure(failure)
        raise failure from None


def _in_plain_words(error: Exception, folder: RunFolder) -> Exception:
    if isinstance(error, UserError | RunFailed):
        return error
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return RunFailed(
            f"the disk is full: cannot write {error.filename or folder.path}. The last "
            "checkpoint is whole; free some space and run again"
        )
    if is_out_of_memory(error):
        return RunFailed("the server is out of memory; lower `resources.clients`")
    log.debug("%s", traceback.format_exc())
    return RunFailed(f"{type(error).__name__}: {error} (the traceback is in {folder.log_file})")
