"""Runs an experiment on a deployment's sites."""

from contextlib import closing

from fedsilo_core.locks import held_alone
from server_app.coordinator.kit import CoordinatorKit
from server_app.coordinator.transport import FleetTransport
from server_app.experiment import Experiment
from server_app.run_folder import RunFolder
from server_app.runner import run_experiment, undisturbed


def run_deployed(experiment: Experiment, folder: RunFolder, kit: CoordinatorKit) -> None:
    """In this process, with the installed server code. A site works for one run at a time."""
    alone = held_alone(kit.path / ".run.lock", f"another run is using the sites of {kit.path}")
    with alone, undisturbed(), closing(FleetTransport(kit, experiment.site_names)) as transport:
        run_experiment(experiment, folder, lambda _: transport)
