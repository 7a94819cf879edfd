"""A site's own file, and what the site keeps beside it: key, log, progress and state."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from client_app.members import MEMBERS_FILE, Members
from client_app.messages import Fault, SiteFault
from client_app.policy import Policy
from client_app.silo import SiloData
from data.dataset import Source
from fedsilo_core.errors import UserError
from fedsilo_core.files import FORMAT, PARTIAL, check_format, naming_unreadable, read_toml
from fedsilo_core.hardware import DeviceChoice
from fedsilo_core.keys import PrivateKey, read_key
from fedsilo_core.logs import LogFile, logging_to
from fedsilo_core.settings import Count
from fedsilo_core.wire import Damaged, Groups, Packet, Tensors, unpack

SITE_FILE, LOG, PROGRESS, STATE = "site.toml", "site.log", "progress.json", "state"
KEY_FILE, MODELS = "site.key", "models"
_HANDSHAKE, _OWN_MODEL, _HELD = "handshake", "own-model", "held"


class SiteFile(SiloData):
    """Only this file says where a site's data is."""

    format: Count = FORMAT
    name: Annotated[str, Field(min_length=1)]
    target: Source | None = None
    target_test: Source | None = None
    """If given, a simulated site scores its own models on it after each round."""
    target_rename: dict[str, str] = {}
    device: DeviceChoice = "auto"
    policy: Policy | None = None
    """It binds a deployed site, with its defaults if it is absent."""

    @property
    def binding_policy(self) -> Policy:
        return self.policy or Policy()


class SiteFolder:
    """A deployed site's kit, or a simulated site's folder in a run, whose owner it trusts."""

    def __init__(self, path: Path, *, deployed: bool = False) -> None:
        self.path = path
        self.deployed = deployed

    def read_file(self) -> SiteFile:
        values = read_toml(path := self.path / SITE_FILE)
        check_format(values.get("format", FORMAT), path)
        try:
            return SiteFile.parse(values, folder=self.path)
        except UserError as mistake:
            raise UserError(f"{path}: {mistake}") from None

    def has_key(self) -> bool:
        with naming_unreadable():
            return (self.path / KEY_FILE).exists()

    def read_name(self) -> str:
        """Also from a file that names no data yet."""
        return str(read_toml(self.path / SITE_FILE).get("name", ""))

    def policy(self) -> Policy:
        return self.read_file().binding_policy

    def key(self) -> PrivateKey:
        return read_key(self.path / KEY_FILE)

    def members(self) -> Members:
        return Members.read(self.path / MEMBERS_FILE, needs_ca=self.deployed)

    def logging(self) -> AbstractContextManager[None]:
        return logging_to(LogFile(self.path / LOG), alone=not self.deployed)

    def show_progress(self, **progress: Any) -> None:
        partial = self.path / (PROGRESS + PARTIAL)
        partial.write_text(json.dumps(progress))
        partial.replace(self.path / PROGRESS)

    def save_handshake(self, run: str, packet: Packet) -> None:
        packet.save(self._file(run, _HANDSHAKE))

    def load_handshake(self, run: str) -> Packet:
        return self._load(run, _HANDSHAKE, Fault.UNKNOWN_RUN)

    def load_state(self, run: str, turn: str | None) -> Groups:
        return unpack(self.stored_state(run, turn)) if turn else {}

    def stored_state(self, run: str, turn: str | None) -> bytes:
        return self._load(run, turn, Fault.STATE_LOST).buffer if turn else b""

    def save_state(self, run: str, turn: str, state: Groups, keep: Iterable[str | None]) -> None:
        """Also drops the states that the server can no longer ask for."""
        wanted = {self._file(run, name) for name in (_HANDSHAKE, _OWN_MODEL, _HELD, *keep) if name}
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

    def hold_update(self, run: str, packet: Packet) -> None:
        """On disk, so that a site that restarts is not lost to its cohort."""
        packet.save(self._file(run, _HELD))

    def held_update(self, run: str) -> Packet:
        return self._load(run, _HELD, Fault.INTERNAL)

    def drop_update(self, run: str) -> None:
        self._file(run, _HELD).unlink(missing_ok=True)

    def _file(self, run: str, name: str) -> Path:
        return self.path / STATE / run / f"{name}.state"

    def _load(self, run: str, name: str, fault: Fault) -> Packet:
        path = self._file(run, name)
        try:
            return Packet.load(path)
        except (FileNotFoundError, Damaged):
            raise SiteFault(fault, f"{path} is missing or damaged") from None
