"""What a worker keeps between the messages of one run: one model, and each site's index."""

from pathlib import Path
from typing import Any

import torch

from client_app.messages import Request, digests
from client_app.silo import Silo, SiloReader
from client_app.site_folder import SiteFolder
from fedsilo_core.wire import Packet, unpack
from models.registry import make_task
from models.roles import load_tensors
from models.task import Task
from strategies.registry import strategy_class


class Session:
    """Every message overwrites all of the model that moves, so nothing passes from site to site."""

    def __init__(self, handshake: Packet, device: torch.device) -> None:
        request = Request.model_validate_json(handshake.header)
        assert request.job
        self.run, self.job = request.run, request.job
        self.task: Task = make_task(self.job.spec)
        self.model = self.task.build()
        self.digests = digests(self.task, self.model)
        load_tensors(self.model, unpack(handshake.buffer).get("frozen", {}))
        self.model.to(device)
        self.roles = self.task.roles(self.model)
        self.strategy = strategy_class(self.job.strategy)
        self.options = self.strategy.Options.parse(self.job.strategy_options)
        self._reader = SiloReader(self.task)
        self._silos: dict[Path, Silo] = {}
        self._tests: dict[Path, list[Any]] = {}

    def silo(self, folder: SiteFolder) -> Silo:
        if folder.path not in self._silos:
            file = folder.read_file()
            self._silos[folder.path] = self._reader.silo(file.name, file, file.target)
        return self._silos[folder.path]

    def target_test(self, folder: SiteFolder) -> list[Any]:
        """Labelled target images, if the site's file names any. They are for scoring only."""
        file = folder.read_file()
        if not (source := file.target_test):
            return []
        if source.path not in self._tests:
            self._tests[source.path] = self.task.read(source, file.target_rename).samples
        return self._tests[source.path]
