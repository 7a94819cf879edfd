"""How packets reach sites. All transports serialise, and give the same result."""

from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any, Protocol

from client_app.site_folder import SiteFolder
from client_app.worker import Worker
from fedsilo_core.errors import RunFailed
from fedsilo_core.wire import Packet

MESSAGE_LIFETIME = 365 * 24 * 3600  # deadlines are ours to keep; Flower's own is 12 hours


class WorkerLost(RunFailed):
    """A Ray worker died. Flower never replaces it, so the run must be submitted again."""


class Transport(Protocol):
    def send(self, site: str, packet: Packet) -> Hashable:
        """Returns at once, with a ticket for the reply."""

    def poll(self, ticket: Any) -> Packet | None:
        """The reply, once, if it has come."""

    def forget(self, ticket: Any) -> None:
        """Nobody will ask for this reply."""

    def absent(self) -> Collection[str]:
        """The sites that are not connected."""
        return ()


class InProcess(Transport):
    """Runs a site when its reply is asked for, so there is only ever one reply in memory."""

    def __init__(self, site_folders: Path) -> None:
        self._folders = site_folders
        self._worker = Worker()

    def send(self, site: str, packet: Packet) -> tuple[str, Packet]:
        return site, packet

    def poll(self, ticket: tuple[str, Packet]) -> Packet:
        site, packet = ticket
        return self._worker.handle(packet, SiteFolder(self._folders / site))

    def forget(self, ticket: tuple[str, Packet]) -> None:
        """It was never run."""
