"""Running an experiment from Python."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsilo_core.errors import UserError
from fedsilo_core.logs import log
from models.task import Scores
from server_app.coordinator.kit import CoordinatorKit
from server_app.experiment_file import load_deployed, load_experiment
from server_app.run_folder import RunFolder, new_run_path
from simulation.progress import live_display
from simulation.simulate import simulate


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    summary: dict[str, Any]

    @property
    def final(self) -> dict[str, Scores]:
        """The scores of the exported model, by site and for `target`."""
        final: dict[str, Scores] = self.summary["final"]
        return final

    @property
    def model(self) -> Path:
        return RunFolder(self.folder).model


def run(
    experiment: str | Path,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    coordinator: str | Path | None = None,
    in_process: bool = False,
    ray_address: str | None = None,
) -> Run:
    """Run an experiment file or a demo to its end, or continue it in `out`.

    `settings` overrides the file, with dotted keys: `{"training.learning-rate": 1e-3}`.
    With the kit of a `coordinator`, its real sites train, and otherwise simulated ones.
    `in_process` gives the same result without Flower and Ray, one site after another.
    With `ray_address`, as HOST:PORT, the simulated sites train on that Ray cluster.
    Raises `UserError` for a mistake, and `RunFailed` if the run cannot finish.
    """
    if coordinator and (in_process or ray_address):
        option = "--in-process" if in_process else "--ray-address"
        raise UserError(f"{option} simulates the sites, so it cannot go with --coordinator")
    with resumable_folder(experiment, out) as path:
        folder = RunFolder(path)
        if coordinator:
            _run_deployed(experiment, settings or {}, folder, Path(coordinator))
        else:
            job = load_experiment(experiment, settings or {}, folder.path), folder
            [failure] = simulate([job], in_process=in_process, ray_address=ray_address)
            if failure:
                raise failure
    return Run(folder.path, folder.summary())


@contextmanager
def resumable_folder(experiment: str | Path, out: str | Path | None) -> Iterator[Path]:
    """`out`, or else a new folder under `runs/`. After Ctrl-C, it says how to go on there."""
    path = Path(out).expanduser().resolve() if out else new_run_path(experiment)
    try:
        yield path
    except KeyboardInterrupt:
        again = shlex.quote(str(path))
        log.warning("interrupted; to continue, run the same command with --out %s", again)
        raise


def _run_deployed(
    name: str | Path, settings: Mapping[str, Any], folder: RunFolder, kit_path: Path
) -> None:
    kit = CoordinatorKit(kit_path)
    experiment = load_deployed(name, settings, folder.path, kit.members().fingerprints)
    from server_app.coordinator.deployed_run import run_deployed  # Flower takes a second

    with live_display():
        log.info("run: %s", folder.path)
        run_deployed(experiment, folder, kit)
