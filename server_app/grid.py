"""The transport over Flower's Grid, in a simulation."""

import itertools
import math
import tempfile
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from flwr.app import Message
from flwr.serverapp import Grid

from client_app.records import SIMULATED_FOLDER, from_records, to_records
from fedsilo_core.errors import RunFailed
from fedsilo_core.logs import log
from fedsilo_core.wire import Packet
from server_app.transport import MESSAGE_LIFETIME, Transport, WorkerLost

_SECONDS_FOR_NODES = 120


@dataclass(eq=False)
class Ticket:
    site: str
    unsent: Packet | None
    wanted: bool = True
    early: tuple[str, IO[bytes]] | None = None
    """A reply that came before its turn. It waits on disk, so memory does not grow with sites."""


class GridTransport(Transport):
    """Any simulated node can play any site, so the number of nodes does not matter.

    Like a real one, a site takes one message at a time: a hung site holds one worker, not all.
    """

    def __init__(self, grid: Grid, site_folders: Path, clients: int | None = None) -> None:
        """At most `clients` messages are under way, though a cluster may have more workers."""
        self._clients = clients or math.inf
        self._grid = grid
        self._folders = site_folders
        self._sent = itertools.count()
        self._queues: dict[str, deque[Ticket]] = defaultdict(deque)
        self._under_way: dict[str, Ticket] = {}

    def send(self, site: str, packet: Packet) -> Ticket:
        self._queues[site].append(ticket := Ticket(site, packet))
        self._push_waiting()
        return ticket

    def poll(self, ticket: Ticket) -> Packet | None:
        if ticket.early:
            header, file = ticket.early
            with file:
                file.seek(0)
                return Packet(header, file.read())
        reply = None
        for message in self._grid.pull_messages(list(self._under_way)):
            if message.has_error():  # our ClientApp itself never raises
                log.debug("%s", message.error.reason)
                raise WorkerLost("a Ray worker died, perhaps for lack of memory")
            answered = self._under_way.pop(message.metadata.reply_to_message_id)
            self._queues[answered.site].popleft()
            self._push_waiting()
            packet = from_records(message.content)
            if answered is ticket:
                reply = packet
            elif answered.wanted:
                answered.early = packet.header, tempfile.TemporaryFile(dir=self._folders)  # noqa: SIM115
                answered.early[1].write(packet.buffer)
        return reply

    def forget(self, ticket: Ticket) -> None:
        ticket.wanted = False

    def _push_waiting(self) -> None:
        for queue in self._queues.values():
            if queue and (packet := queue[0].unsent) is not None and self._has_room():
                self._push(queue[0], packet)

    def _has_room(self) -> bool:
        return len(self._under_way) < self._clients

    def _push(self, ticket: Ticket, packet: Packet) -> None:
        records = to_records(packet, {SIMULATED_FOLDER: str(self._folders / ticket.site)})
        nodes = self._nodes()
        message = Message(
            records, nodes[next(self._sent) % len(nodes)], "train", ttl=MESSAGE_LIFETIME
        )
        [message_id] = self._grid.push_messages([message])
        self._under_way[message_id], ticket.unsent = ticket, None

    def _nodes(self) -> list[int]:
        """The ServerApp may start before Flower has registered a node."""
        deadline = time.monotonic() + _SECONDS_FOR_NODES
        while not (nodes := sorted(self._grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RunFailed(f"Flower registered no SuperNode in {_SECONDS_FOR_NODES} s")
            time.sleep(0.05)
        return nodes
