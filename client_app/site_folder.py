"""A site's own file, and what the site keeps beside it: log, progress and state."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from client_app.messages import Fault, SiteFault
from client_app.silo import SiloData
from data.dataset import Source
from fedsilo_core.files import PARTIAL, read_toml
from fedsilo_core.hardware import DeviceChoice
from fedsilo_core.logs import LogFile, logging_to
from fedsilo_core.settings import UserPath
from fedsilo_core.wire import Damaged, Groups, Packet, Tensors, unpack

SITE_FILE, LOG, PROGRESS, STATE = "site.toml", "site.log", "progress.json", "state"
_HANDSHAKE, _OWN_MODEL = "handshake", "own-model"


class SiteFile(SiloData):
    """Only this file says where a site's data is."""

    name: str
    target: UserPath | None = None
    target_test: Source | None = None
    """If given, the site scores its own models on it after each round."""
    target_rename: dict[str, str] = {}
    device: DeviceChoice = "auto"


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read_file(self) -> SiteFile:
        return SiteFile.parse(read_toml(self.path / SITE_FILE), folder=self.path)

    def logging(self) -> AbstractContextManager[None]:
        return logging_to(LogFile(self.path / LOG))

    def show_progress(self, **progress: Any) -> None:
        partial = self.path / (PROGRESS + PARTIAL)
        partial.write_text(json.dumps(progress))
        partial.replace(self.path / PROGRESS)

    def save_handshake(self, run: str, packet: Packet) -> None:
        packet.save(self._file(run, _HANDSHAKE))

    def load_handshake(self, run: str) -> Packet:
        return self._load(run, _HANDSHAKE, Fault.UNKNOWN_RUN)

    def load_state(self, run: str, turn: str | None) -> Groups:
        return unpack(self._load(run, turn, Fault.STATE_LOST).buffer) if turn else {}

    def save_state(self, run: str, turn: str, state: Groups, keep: Iterable[str | None]) -> None:
        """Also drops the states that the server can no longer ask for."""
        wanted = {self._file(run, name) for name in (_HANDSHAKE, _OWN_MODEL, *keep) if name}
        for path in set(self._file(run, turn).parent.iterdir()) - wanted:
            path.unlink(missing_ok=True)
        Packet.of({}, state).save(self._file(run, turn))

    def save_own_model(self, run: str, round_number: int, model: Tensors) -> None:
        Packet.of({"round": round_number}, {"model": model}).save(self._file(run, _OWN_MODEL))

    def load_own_model(self, run: str, round_number: int) -> Groups:
        packet = self._load(run, _OWN_MODEL, Fault.STATE_LOST)
        if json.loads(packet.header)["round"] != round_number:
            raise SiteFault(Fault.STATE_LOST, f"the model of round {round_number} was not kept")
        return unpack(packet.buffer)

    def _file(self, run: str, name: str) -> Path:
        return self.path / STATE / run / f"{name}.state"

    def _load(self, run: str, name: str, fault: Fault) -> Packet:
        path = self._file(run, name)
        try:
            return Packet.load(path)
        except (FileNotFoundError, Damaged):
            raise SiteFault(fault, f"{path} is missing or damaged") from None
