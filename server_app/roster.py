"""Who takes part: the handshake, waiting for replies, and sites that drop out and come back."""

import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence

from client_app.messages import DELIVER, EVALUATE, HELLO, OWN_MODEL, Fault, Hello, Reply, Request
from fedsilo_core.logs import log
from fedsilo_core.wire import Groups, Packet
from server_app.checks import Rejected, check_hello, open_reply
from server_app.deadlines import Deadlines
from server_app.transport import Transport

_POLL_SECONDS = (0.01, 0.25)  # longer as a wait goes on: polls take a core from the sites
_WITHOUT_QUORUM = (EVALUATE, OWN_MODEL, DELIVER)
_ABSENT = "it is not connected"


class Roster:
    """A site that misses a deadline gets no work until it answers a new handshake."""

    def __init__(
        self,
        names: Sequence[str],
        transport: Transport,
        deadlines: Deadlines,
        handshake: Request,
        frozen: Groups,
        digests: Mapping[str, str],
        needed: int = 1,
    ) -> None:
        """With fewer than `needed` sites connected, it waits for more however long that takes."""
        self.names = sorted(names)
        self.hellos: dict[str, Hello] = {}
        self._transport = transport
        self._deadlines = deadlines
        self._handshake = handshake
        self._greeting = handshake.packet(frozen)
        self._digests = digests
        self._away: dict[str, Hashable] = {}
        self._last_timeout = -math.inf
        self._needed = needed
        self._awaited: list[str] = []

    def greet(self) -> dict[str, Rejected]:
        """The opening handshake. Returns the sites that failed it."""
        self._away = {site: self._transport.send(site, self._greeting) for site in self.names}
        started = time.monotonic()
        found = {s: self._admit(s, started, self._deadlines.allow(s, HELLO)) for s in self.names}
        return {site: rejection for site, rejection in found.items() if rejection}

    def welcome_back(self, seconds: float = 0) -> None:
        started = time.monotonic()
        for site in list(self._away):
            if not self._admit(site, started, seconds):
                log.info("%s has joined again", site)

    def exchange(
        self, requests: Mapping[str, Request], buffer: bytes
    ) -> Iterator[tuple[str, tuple[Reply, Groups, int] | Rejected]]:
        """Each site's reply, tensors and bytes, in name order, or why there are none."""
        self.welcome_back()
        started = time.monotonic()
        tickets = {
            site: self._transport.send(site, Packet(request.packet().header, buffer))
            for site, request in requests.items()
            if site not in self._away
        }
        for site in sorted(requests):
            try:
                if site not in tickets:
                    raise Rejected("it has not come back")
                yield site, self._receive(site, requests[site], tickets.pop(site), started)
            except Rejected as rejection:
                yield site, rejection

    def _receive(
        self, site: str, request: Request, ticket: Hashable, started: float
    ) -> tuple[Reply, Groups, int]:
        allowed = self._deadlines.allow(site, request.verb)
        needed = 0 if request.verb in _WITHOUT_QUORUM else self._needed
        if (packet := self._wait(site, ticket, started, allowed, needed)) is None:
            self._last_timeout = time.monotonic()
            self._transport.forget(ticket)
            self._away[site] = self._transport.send(site, self._greeting)
            is_absent = site in self._transport.absent()
            raise Rejected(_ABSENT if is_absent else f"it did not reply within {allowed:g} s")
        if self._last_timeout < started:  # otherwise the wait was for a hung site, not this one
            self._deadlines.record(request.verb, time.monotonic() - started)
        try:
            return *open_reply(packet, site, request), len(packet)
        except Rejected as rejection:
            if rejection.fault is Fault.UNKNOWN_RUN:
                self._away[site] = self._transport.send(site, self._greeting)
            raise

    def _admit(self, site: str, started: float, allowed: float) -> Rejected | None:
        if (packet := self._wait(site, self._away[site], started, allowed, self._needed)) is None:
            is_absent = site in self._transport.absent()
            return Rejected(_ABSENT if is_absent else "it did not answer the handshake")
        try:
            reply, _ = open_reply(packet, site, self._handshake)
            check_hello(reply, self._digests)
        except Rejected as rejection:
            self._away[site] = self._transport.send(site, self._greeting)
            return rejection
        assert reply.hello
        self.hellos[site] = reply.hello
        del self._away[site]
        return None

    def _wait(
        self, site: str, ticket: Hashable, started: float, allowed: float, needed: int
    ) -> Packet | None:
        """A site that comes back has its full time again, unless the user fixed the deadline."""
        began = dispensable_since = time.monotonic()
        while (packet := self._transport.poll(ticket)) is None and allowed:
            now, absent = time.monotonic(), sorted(self._transport.absent())
            if absent and absent != self._awaited:
                log.info("waiting for %s to connect", ", ".join(absent))
            self._awaited = absent
            if site not in absent or len(self.names) - len(absent) < needed:
                dispensable_since = now
            if site in absent and not self._deadlines.fixed:
                started = now
            if now >= started + allowed or now > dispensable_since + self._deadlines.patience:
                break
            time.sleep(min(_POLL_SECONDS[0] + (now - began) / 100, _POLL_SECONDS[1]))
        return packet
