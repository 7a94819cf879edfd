"""A site's own file, and what the site keeps beside it: log, progress and state."""

import json
import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from client_app.messages import Fault, SiteFault
from data.dataset import SiteData
from fedsilo_core.files import PARTIAL, read_toml
from fedsilo_core.hardware import DeviceChoice
from fedsilo_core.logs import logging_to
from fedsilo_core.settings import UserPath
from fedsilo_core.wire import Damaged, Groups, Packet, unpack

SITE_FILE, LOG, PROGRESS = "site.toml", "site.log", "progress.json"
_HANDSHAKE = "handshake"


class SiteFile(SiteData):
    """Only this file says where a site's data is."""

    name: str
    target: UserPath | None = None
    device: DeviceChoice = "auto"


class SiteFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read_file(self) -> SiteFile:
        return SiteFile.parse(read_toml(self.path / SITE_FILE), folder=self.path)

    def logging(self) -> AbstractContextManager[None]:
        handler = logging.FileHandler(self.path / LOG, encoding="utf-8", delay=True)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        return logging_to(handler)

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
        wanted = {self._file(run, name) for name in (_HANDSHAKE, *keep) if name}
        for path in set(self._file(run, turn).parent.iterdir()) - wanted:
            path.unlink(missing_ok=True)
        Packet.of({}, state).save(self._file(run, turn))

    def _file(self, run: str, name: str) -> Path:
        return self.path / "state" / run / f"{name}.state"

    def _load(self, run: str, name: str, fault: Fault) -> Packet:
        path = self._file(run, name)
        try:
            return Packet.load(path)
        except (FileNotFoundError, Damaged):
            raise SiteFault(fault, f"{path} is missing or damaged") from None
