"""What a worker keeps between the messages of one run: one model, and each site's index."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from client_app.messages import Job, Refusal, Refused, Request, digests
from client_app.silo import Silo, SiloReader
from client_app.site_folder import SiteFile, SiteFolder
from fedsilo_core.digest import files_digest, full_digest
from fedsilo_core.hardware import choose_device
from fedsilo_core.wire import Packet, unpack
from models.registry import make_task
from models.roles import load_tensors
from models.task import Task
from strategies.base import Strategy
from strategies.registry import strategy_class


class Session:
    """Every message overwrites all of the model that moves, so nothing passes from site to site."""

    def __init__(self, handshake: Packet, folder: SiteFolder, file: SiteFile) -> None:
        """Raises `Refused`, before anything is built, for a job that the site does not admit."""
        request = Request.model_validate_json(handshake.header)
        assert request.job
        self.run, self.job = request.run, request.job
        self.digest = full_digest(handshake.header, handshake.buffer)
        self.strategy = admit(self.job, folder, file)
        self.options = self.strategy.Options.parse(self.job.strategy_options)
        device = choose_device(file.device)
        self.task: Task = make_task(self.job.spec)
        self.model = self.task.build()
        self.digests = digests(self.task, self.model)
        load_tensors(self.model, unpack(handshake.buffer).get("frozen", {}))
        self.model.to(device)
        self.roles = self.task.roles(self.model)
        self._reader = SiloReader(self.task)
        self._silos: dict[Path, Silo] = {}
        self._tests: dict[Path, list[Any]] = {}

    def silo(self, folder: SiteFolder, file: SiteFile) -> Silo:
        """At a deployed site, as much of it as the present policy allows."""
        if folder.path not in self._silos:
            self._silos[folder.path] = self._index(folder, file)
        silo, policy = self._silos[folder.path], file.binding_policy
        if not folder.deployed:
            return silo
        if not policy.covers(silo.train):
            raise Refused(Refusal.PATIENTS)
        return silo if silo.val and policy.covers(silo.val) else replace(silo, val=None)

    def target_test(self, file: SiteFile) -> list[Any]:
        """Labelled target images, if the site's file names any. They are for scoring only."""
        if not (source := file.target_test):
            return []
        if source.path not in self._tests:
            self._tests[source.path] = self.task.read(source, file.target_rename).samples
        return self._tests[source.path]

    def _index(self, folder: SiteFolder, file: SiteFile) -> Silo:
        if not folder.deployed:
            return self._reader.silo(file.name, file, file.target)
        # Only images that the server holds too, and so are public, serve as the target.
        silo = self._reader.silo(file.name, file, file.target if self.job.target else None)
        if self.job.target not in (None, files_digest(sample.path for sample in silo.target)):
            raise Refused(Refusal.TARGET)
        return silo


def admit(job: Job, folder: SiteFolder, file: SiteFile) -> type[Strategy]:
    """The job's strategy. At a deployed site, nothing is done for a job before this passes."""
    if not folder.deployed:
        return strategy_class(job.strategy)
    policy = file.binding_policy
    strategy = policy.admit(job)
    if job.masked:
        listed = folder.members().fingerprints
        others = job.peers.keys() - {file.name}
        if unknown := [name for name in others if listed.get(name) != job.peers[name]]:
            raise Refused(Refusal.PEERS, ", ".join(sorted(unknown)))
        if len(job.trainers) < policy.min_cohort:
            raise Refused(Refusal.COHORT_SIZE)
    return strategy
