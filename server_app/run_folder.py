"""A run's folder: what it holds, who may write to it, and which experiment may continue in it."""

import json
import secrets
import shutil
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import tomli_w

from client_app.members import MEMBERS_FILE, Members
from client_app.site_folder import KEY_FILE, PROGRESS, SITE_FILE, STATE, SiteFile
from fedsilo_core.errors import UserError
from fedsilo_core.files import (
    FORMAT,
    PARTIAL,
    check_format,
    read_json,
    read_toml,
    write_atomically,
    write_json,
)
from fedsilo_core.keys import make_key, public_text
from fedsilo_core.locks import held_alone
from server_app.checkpoints import Checkpoints
from server_app.experiment import Experiment
from server_app.site_logs import SitesRefuse
from server_app.sites import Row

_LOCK = ".lock"
_MARK = "fedsilo-run.json"
# A continued run may change these: none of them changes what a finished round meant.
_FREE = (
    "rounds",
    "export",
    "deployed-sites.",
    "exchange.masking",
    "faults.",
    "report.",
    "resources.device",
    "resources.clients",
    "training.micro-batch",
)


def new_run_path(experiment: str | Path) -> Path:
    """A name under `runs/`. The random end keeps runs apart that start in the same second."""
    name = f"{Path(experiment).stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return Path("runs", name).resolve()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.experiment_file = path / "experiment.toml"
        self.summary_file = path / "summary.json"
        self.metrics_file = path / "metrics.jsonl"
        self.log_file = path / "run.log"
        self.report_file = path / "report.html"
        self.samples_file = path / "samples.json"
        self.tensorboard = path / "tensorboard"
        self.sites = path / "sites"
        self.model = path / "model"
        self.checkpoints = Checkpoints(path / "checkpoints")

    def locked(self) -> AbstractContextManager[None]:
        return held_alone(self.path / _LOCK, f"another run is writing to {self.path}")

    def reconcile(self, asked: Experiment) -> Experiment:
        """The experiment as it must run here: with what the run's first start fixed."""
        self.refuse_if_foreign()
        if self.checkpoints.rounds() or self.model.exists():
            return self._continued(asked)
        steps = asked.training.get("schedule-steps", asked.rounds * asked.local_steps)
        return asked.changed({"training": {"schedule-steps": steps}})

    def refuse_if_foreign(self) -> None:
        if not self._is_ours() and self.holds_files():
            raise UserError(f"{self.path} is not empty and not a run folder; choose another")

    def holds_files(self) -> bool:
        return self.path.is_file() or any(_is_foreign(path) for path in self.path.glob("*"))

    def is_finished(self, experiment: Experiment) -> bool:
        summary = self.summary()
        wanted = {"status": "completed", "rounds": experiment.rounds, "export": experiment.export}
        return wanted.items() <= summary.items() and not summary.get("undelivered")

    def summary(self) -> dict[str, Any]:
        if not self.summary_file.exists():
            return {}
        summary: dict[str, Any] = read_json(self.summary_file)
        check_format(summary.get("format"), self.summary_file)
        return summary

    def write_summary(self, **summary: Any) -> None:
        write_json(self.summary_file, {"format": FORMAT, **summary})

    def record_failure(self, failure: Exception) -> None:
        """A finished run that fails to be extended keeps its model, and so that model's scores."""
        if self._is_ours():
            is_private = isinstance(failure, SitesRefuse)
            error = "a site could not take part in the handshake" if is_private else str(failure)
            rounds = max(self.checkpoints.rounds(), default=0)
            news = {"status": "failed", "rounds": rounds, "error": error}
            self.write_summary(**self.summary() | news)

    def write_experiment(self, experiment: Experiment) -> None:
        if not self._is_ours():
            write_json(self.path / _MARK, {"format": FORMAT})
        write_atomically(self.experiment_file, tomli_w.dumps(experiment.dump()).encode())

    def write_site_files(self, experiment: Experiment) -> None:
        """Each simulated site gets a folder and a file of its own, as a real one has."""
        target = experiment.target
        shared: dict[str, Any] = {
            "target": target.unlabelled,
            "device": experiment.resources.device,
        }
        if experiment.report.local_models:
            shared |= {"target_test": target.test, "target_rename": target.rename}
        for name, site in experiment.sites.items():
            file = SiteFile(**dict(site), **shared, name=name)
            write_atomically(self.sites / name / SITE_FILE, tomli_w.dumps(file.dump()).encode())
            (self.sites / name / PROGRESS).unlink(missing_ok=True)

    def write_site_keys(self, names: Sequence[str]) -> None:
        """For simulated sites that mask their updates."""
        keys = {name: self.sites / name / KEY_FILE for name in names}
        for path in keys.values():
            path.unlink(missing_ok=True)
        public = {name: public_text(make_key(path).public_key()) for name, path in keys.items()}
        members = Members(sites=public)
        for name in names:
            members.write(self.sites / name / MEMBERS_FILE)

    def write_metrics(self, history: Sequence[Row]) -> None:
        """Whole, as the checkpoint has it, so no crash leaves half a line or a round twice."""
        lines = (json.dumps({"format": FORMAT, **row}, ensure_ascii=False) for row in history)
        write_atomically(self.metrics_file, *(f"{line}\n".encode() for line in lines))

    def read_metrics(self) -> list[Row]:
        text = self.metrics_file.read_bytes() if self.metrics_file.exists() else b""
        return [json.loads(line) for line in text.splitlines()]

    def read_experiment(self) -> Experiment:
        values = read_toml(self.experiment_file)
        check_format(values.get("format"), self.experiment_file)
        return Experiment.parse(values)

    def remove_model(self, name: str) -> None:
        shutil.rmtree(self.path / name, ignore_errors=True)

    def remove_site_states(self) -> None:
        for folder in self.sites.glob(f"*/{STATE}"):
            shutil.rmtree(folder)

    def _is_ours(self) -> bool:
        """A user's own project may well hold an `experiment.toml` and a `sites/` too."""
        return (self.path / _MARK).is_file()

    def _continued(self, asked: Experiment) -> Experiment:
        stored = self.read_experiment()
        training = {"schedule-steps": stored.training["schedule-steps"]} | asked.training
        if training["precision"] == "auto":
            training["precision"] = stored.training["precision"]
        threads = asked.resources.cpus_per_client or stored.resources.cpus_per_client
        asked = asked.changed({"training": training, "resources": {"cpus-per-client": threads}})
        old, new = _flat(stored.dump()), _flat(asked.dump())
        differences = [
            f"`{key}` is {old.get(key, 'unset')} there, not {new.get(key, 'unset')}"
            for key in sorted(old | new, key=lambda key: (key.count("."), key))
            if old.get(key) != new.get(key) and not key.startswith(_FREE)
        ]
        done = max([*self.checkpoints.rounds(), self.summary().get("rounds", 0)])
        if bool(stored.deployed_sites) != bool(asked.deployed_sites):
            differences = [f"it was {'deployed' if stored.deployed_sites else 'simulated'}"]
        if asked.rounds < done:
            differences.append(f"it has finished {done} `rounds`, more than {asked.rounds}")
        if differences:
            more = f" (and {len(differences) - 3} more)" * (len(differences) > 3)
            raise UserError(
                f"{self.path} holds a run with other settings: {'; '.join(differences[:3])}"
                f"{more}. Choose another folder"
            )
        if not self.checkpoints.rounds() and not self.is_finished(asked):
            raise UserError(f"{self.path} has a model but no checkpoint to continue from")
        return asked


def _is_foreign(path: Path) -> bool:
    return not path.name.startswith(".") and path.suffix != PARTIAL


def _flat(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat
