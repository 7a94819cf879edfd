"""The transport to deployed sites. Requests are safe to repeat, so they outlast a restart."""

import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Array, Message

from client_app.flower_internals import Control, LinkError, Presence, ServerRun
from client_app.messages import Fault, Reply
from client_app.records import KEEP, REUSE, TICKET, flat_array, from_records, records_of
from fedsilo_core.errors import UserError
from fedsilo_core.logs import log
from fedsilo_core.pacing import pause_after
from fedsilo_core.wire import Packet
from server_app.coordinator.kit import CoordinatorKit
from server_app.transport import MESSAGE_LIFETIME, Transport

BUNDLE: Mapping[str, bytes | Path] = {
    "pyproject.toml": b"""
        project = { name = "fedsilo", version = "0" }
        [tool.flwr.app]
        publisher = "fedsilo"
        components = { serverapp = "server_app.app:app", clientapp = "client_app.app:app" }
    """
}
"""A run must bring one. It only names the apps, since each end runs its installed copy."""
_SECONDS_BETWEEN_ROLL_CALLS = 0.5
_MOST_SENDS = 5  # to a site that goes down again each time
_WORTH_KEEPING = 2**16  # bytes


@dataclass(eq=False)
class Ticket:
    site: str
    packet: Packet
    name: str = field(default_factory=lambda: secrets.token_hex(8))
    made: float = field(default_factory=time.monotonic)
    next_poll: float = 0
    message: str = ""
    sent_to: Presence | None = None
    sends: int = 0


@dataclass(frozen=True)
class Shared:
    """A buffer that goes to several sites, or to one site twice. Flower hashes an array once."""

    name: str
    flat: Array


class FleetTransport(Transport):
    """A site is whoever holds the key that the kit lists under its name."""

    def __init__(
        self,
        kit: CoordinatorKit,
        sites: Collection[str],
        bundle: Mapping[str, bytes | Path] = BUNDLE,
    ) -> None:
        self._kit, self._sites, self._bundle = kit, set(sites), bundle
        self._enrolled = set(sites)
        self._run: ServerRun | None = None
        self._online: dict[str, Presence] = {}
        self._next_roll_call = 0.0
        self._is_missed = False
        self._open: dict[str, Ticket] = {}
        self._shared = Shared("", flat_array(b""))
        self._holding: dict[str, tuple[Presence, str]] = {}

    def send(self, site: str, packet: Packet) -> Ticket:
        self._open[site] = ticket = Ticket(site, packet)
        self._attend()
        return ticket

    def poll(self, ticket: Ticket) -> Packet | None:
        if time.monotonic() < ticket.next_poll:
            return None
        ticket.next_poll = time.monotonic() + pause_after(ticket.made)
        self._attend()
        if ticket.site not in self._enrolled:
            return self._close(ticket, Reply(fault=Fault.REVOKED).packet())
        if ticket.sends > _MOST_SENDS:
            return self._close(ticket, Reply(fault=Fault.RESTARTS).packet())
        if not (self._run and ticket.sent_to):
            return None
        with self._noticing_loss():
            reply = self._run.reply_to(ticket.message, lambda: self._is_present(ticket))
            if isinstance(reply, Message):
                return self._close(ticket, self._packet_of(reply, ticket))
            if reply:
                ticket.sent_to, self._next_roll_call = None, 0
        return None

    def forget(self, ticket: Ticket) -> None:
        self._open.pop(ticket.site, None)

    def absent(self) -> set[str]:
        return self._enrolled - self._online.keys()

    def close(self) -> None:
        if self._run:
            self._run.close()

    def _attend(self) -> None:
        """Send what is due: to a site that has come, or come again, since it was last sent."""
        with self._noticing_loss():
            if time.monotonic() > self._next_roll_call:
                self._call_the_roll()
            for ticket in self._open.values():
                if (presence := self._online.get(ticket.site)) and presence != ticket.sent_to:
                    ticket.sends += 1
                    if ticket.sends <= _MOST_SENDS:
                        self._push(ticket, presence)

    def _call_the_roll(self) -> None:
        self._next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
        members = self._kit.members()  # anew, so that a revoked site gets no further message
        self._enrolled = self._sites & members.sites.keys()
        if not self._run:
            address, secret = self._kit.superlink()
            control = Control(address, members.ca)
            control.stop_runs()  # such as one that was killed
            self._run = ServerRun(address, members.ca, secret, control.start_run(self._bundle))
            self._is_missed = False
        by_key = self._run.online()
        self._online = {name: by_key[key] for name, key in members.sites.items() if key in by_key}

    def _push(self, ticket: Ticket, presence: Presence) -> None:
        assert self._run
        buffer, fields = ticket.packet.buffer, {TICKET: ticket.name}
        flat = flat_array(buffer)
        if len(buffer) >= _WORTH_KEEPING:
            if self._shared.flat.data != buffer:
                self._shared = Shared(ticket.name, flat)
            if self._holding.get(ticket.site) == (presence, self._shared.name):
                fields[REUSE], flat = self._shared.name, flat_array(b"")
            else:
                fields[KEEP], flat = self._shared.name, self._shared.flat
                self._holding.pop(ticket.site, None)
        records = records_of(ticket.packet.header, flat, fields)
        message = Message(records, presence.node, "train", ttl=MESSAGE_LIFETIME)
        ticket.message, ticket.sent_to = self._run.send(message), presence

    def _packet_of(self, reply: Message, ticket: Ticket) -> Packet:
        assert ticket.sent_to
        if ticket.packet.buffer == self._shared.flat.data:
            self._holding[ticket.site] = ticket.sent_to, self._shared.name
        try:
            return from_records(reply.content)
        except KeyError:
            return Packet("", b"")  # the reply checks call it malformed

    def _close(self, ticket: Ticket, reply: Packet) -> Packet:
        self.forget(ticket)
        return reply

    def _is_present(self, ticket: Ticket) -> bool:
        return bool(self._run and ticket.sent_to in self._run.online().values())

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        """Flower does not recover a run from a restarted SuperLink, so a new one replaces it."""
        try:
            yield
        except (LinkError, UserError) as error:
            if not self._is_missed:
                log.warning(
                    "the coordinator does not answer (%s); the run goes on as soon as "
                    "`fedsilo coordinator %s` runs", error, self._kit.path,
                )  # fmt: skip
            self.close()
            self._run, self._online, self._is_missed = None, {}, True
            for ticket in self._open.values():
                ticket.sent_to, ticket.sends = None, 0
