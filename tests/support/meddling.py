"""A transport that lets a test spoil, delay or lose what real sites send."""

import json
from dataclasses import dataclass

from fedsilo_core.wire import Packet, unpack
from server_app.experiment_file import load_experiment
from server_app.run_folder import RunFolder
from server_app.runner import run_experiment
from server_app.transport import InProcess


@dataclass
class Exchange:
    """One request, and the site's true reply, which a test may change."""

    site: str
    request: dict
    fields: dict
    tensors: dict

    def is_training(self, site=None, round=None):
        asked = self.request
        return (
            asked["verb"] == "train"
            and site in (None, self.site)
            and round in (None, asked["round"])
        )


class Meddling(InProcess):
    def __init__(self, folders, meddle, is_silent):
        super().__init__(folders)
        self.meddle, self.is_silent = meddle, is_silent

    def poll(self, ticket):
        site, packet = ticket
        request = json.loads(packet.header)
        if self.is_silent(site, request):
            return None
        reply = self.answer(site, packet)
        exchange = Exchange(site, request, json.loads(reply.header), unpack(reply.buffer))
        return self.meddle(exchange) or Packet.of(exchange.fields, exchange.tensors)

    def answer(self, site, packet):
        return super().poll((site, packet))


def run_meddled(file, out, settings=None, meddle=lambda _: None, is_silent=lambda *_: False):
    folder = RunFolder(out)
    experiment = load_experiment(file, settings or {}, out)
    run_experiment(experiment, folder, lambda sites: Meddling(sites, meddle, is_silent))
    return folder
