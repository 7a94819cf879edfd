"""The transport over Flower's Grid."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import IO

from flwr.app import Message
from flwr.serverapp import Grid

from client_app.records import from_records, to_records
from fedsilo_core.errors import RunFailed
from fedsilo_core.logs import log
from fedsilo_core.wire import Packet
from server_app.transport import Transport, WorkerLost

_SECONDS_FOR_NODES = 120
_LIFETIME = 365 * 24 * 3600  # deadlines are ours to keep; Flower's own is 12 hours


class GridTransport(Transport):
    """Any simulated node can play any site, so the number of nodes does not matter."""

    def __init__(self, grid: Grid, site_folders: Path) -> None:
        self._grid = grid
        self._folders = site_folders
        self._turns = itertools.count()
        self._pending: set[str] = set()
        self._forgotten: set[str] = set()
        self._early: dict[str, tuple[str, IO[bytes]]] = {}

    def send(self, site: str, packet: Packet) -> str:
        nodes = self._nodes()
        records = to_records(packet, simulated_folder=str(self._folders / site))
        message = Message(records, nodes[next(self._turns) % len(nodes)], "train", ttl=_LIFETIME)
        [ticket] = self._grid.push_messages([message])
        self._pending.add(ticket)
        return ticket

    def poll(self, ticket: str) -> Packet | None:
        """Replies that come before their turn wait on disk, so memory does not grow with sites."""
        if ticket in self._early:
            header, file = self._early.pop(ticket)
            with file:
                file.seek(0)
                return Packet(header, file.read())
        wanted = None
        for message in self._grid.pull_messages(self._pending):
            answered = message.metadata.reply_to_message_id
            self._pending.remove(answered)
            if message.has_error():  # our ClientApp itself never raises
                log.debug("%s", message.error.reason)
                cause = (message.error.reason or "").strip().splitlines()[-1:]
                raise WorkerLost(f"a Ray worker died: {''.join(cause)[:300]}")
            packet = from_records(message.content)
            if answered == ticket:
                wanted = packet
            elif answered in self._forgotten:
                self._forgotten.remove(answered)
            else:
                file = tempfile.TemporaryFile(dir=self._folders)  # noqa: SIM115
                file.write(packet.buffer)
                self._early[answered] = packet.header, file
        return wanted

    def forget(self, ticket: str) -> None:
        if ticket in self._early:
            self._early.pop(ticket)[1].close()
        else:
            self._forgotten.add(ticket)

    def _nodes(self) -> list[int]:
        """The ServerApp may start before Flower has registered a node."""
        deadline = time.monotonic() + _SECONDS_FOR_NODES
        while not (nodes := sorted(self._grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RunFailed(f"Flower registered no SuperNode in {_SECONDS_FOR_NODES} s")
            time.sleep(0.05)
        return nodes
