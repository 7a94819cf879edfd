"""Real kits, served in this process: all of a deployment but the network."""

import json

import tomli_w

import fedsilo
from client_app.site_folder import SiteFolder
from client_app.worker import Worker
from fedsilo_core.files import read_toml
from fedsilo_core.wire import Packet
from server_app.coordinator.kit import CoordinatorKit
from server_app.experiment import merged
from server_app.experiment_file import load_deployed
from server_app.run_folder import RunFolder
from server_app.runner import run_experiment
from tests.support.meddling import Meddling


class Kits:
    def __init__(self, experiment, folder, host="localhost"):
        self.experiment, self.path = experiment, folder
        fedsilo.provision(host, folder, experiment=experiment)
        self.coordinator = CoordinatorKit(folder / "coordinator")
        self.sites = list(self.coordinator.members().sites)

    def edit(self, changes, *sites):
        for site in sites or self.sites:
            file = self.path / site / "site.toml"
            file.write_text(tomli_w.dumps(merged(read_toml(file), changes)))

    def allow(self, *payloads):
        self.edit({"policy": {"payloads": ["metrics", *payloads]}})

    def ledger(self, site):
        lines = (self.path / site / "ledger.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    def kinds(self, site):
        return [entry["kind"] for entry in self.ledger(site)]

    def load(self, out, settings=None):
        enrolled = self.coordinator.members().fingerprints
        return load_deployed(self.experiment, {"rounds": 1} | (settings or {}), out, enrolled)

    def run(self, out, settings=None, **how):
        run_experiment(self.load(out, settings), RunFolder(out), lambda _: ToKits(self.path, **how))
        return RunFolder(out)


class ToKits(Meddling):
    """`forge` may change a request's fields, as a dishonest server would."""

    def __init__(self, kits, meddle=lambda _: None, is_silent=lambda *_: False, forge=None):
        super().__init__(kits, meddle, is_silent)
        self.kits, self.forge, self.workers = kits, forge, {}

    def answer(self, site, packet):
        if self.forge:
            self.forge(site, request := json.loads(packet.header))
            packet = Packet(json.dumps(request), packet.buffer)
        worker = self.workers.setdefault(site, Worker())
        return worker.handle(packet, SiteFolder(self.kits / site, deployed=True))
