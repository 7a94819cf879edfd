"""The sites as a strategy sees them: checked replies, a quorum, and a record of each round."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from client_app.compression import compressed_like, decompress
from client_app.messages import DELIVER, EVALUATE, OWN_MODEL, Fault, Reply, Request
from fedsilo_core.logs import log
from fedsilo_core.wire import Groups, Tensors, pack
from models.roles import Role
from models.task import Scores
from server_app.checks import Rejected, check_tensors
from server_app.roster import Roster
from server_app.site_logs import SiteLogs
from strategies.averaging import site_weights
from strategies.base import Sites, Strategy, Update

Row = dict[str, Any]
"""A line of `metrics.jsonl`."""
Turns = dict[str, str]
"""For each site, the exchange whose state counts."""


class BelowQuorum(Exception):
    pass


class RoundSites(Sites):
    """One try of one round. If the try fails, it is dropped with all that it accepted."""

    def __init__(
        self,
        roster: Roster,
        logs: SiteLogs,
        template: Request,
        turns: list[Turns],
        roles: Mapping[str, Role],
        options: Strategy.Options,
        quorum: int,
        trainers: Sequence[str] = (),
        bits: int = 32,
    ) -> None:
        """`template` holds the run and round; `turns` has an entry a checkpoint, oldest first.

        A strategy sees only the `trainers`, if there are any; all sites score.
        """
        self.names = sorted(trainers) or roster.names
        self.accepted: Turns = dict(turns[-1]) if turns else {}
        self.lost_state: set[str] = set()
        self.rows: dict[str, Row] = {
            site: {"round": template.round, "site": site, "status": "ok"}
            | {"seconds": 0.0, "bytes_down": 0, "bytes_up": 0}
            for site in roster.names
        }
        self._roster, self._logs, self._template, self._turns = roster, logs, template, turns
        self._roles, self._options, self._quorum = roles, options, quorum
        self._bits = bits
        self._exchanges = 0
        self._open: Iterator[Update] = iter(())

    def call(self, verb: str, send: Groups, expect: Groups) -> Iterator[Update]:
        self.settle()
        self._open = self._updates(verb, send, expect)
        return self._open

    def settle(self) -> None:
        """Take the replies that a strategy left unread, so that the quorum is always checked."""
        for _ in self._open:
            pass

    def evaluate(
        self, model: Tensors, *, final: bool = False, as_sent: bool = False
    ) -> dict[str, Scores]:
        """Scores need no quorum: a site that gives none is named, and the run goes on."""
        scores = {}
        how = {"final": final, "as_sent": as_sent or final}
        for site, outcome in self._exchange(self._roster.names, EVALUATE, {"model": model}, **how):
            if isinstance(outcome, Rejected):
                self.rows[site]["unscored"] = str(outcome)
                if self.rows[site]["status"] == "ok":
                    log.warning("%s gave no scores: %s", site, outcome)
            elif outcome[0].scores:
                scores[site] = outcome[0].scores
        return scores

    def own_model(self, site: str, like: Tensors) -> Tensors | None:
        """The site's model as it trained it in this round, if it has kept one."""
        [(_, outcome)] = self._exchange([site], OWN_MODEL, {})
        try:
            if isinstance(outcome, Rejected):
                raise outcome
            check_tensors(outcome[1], {"model": like}, self._roles)
        except Rejected as flaw:
            log.warning("%s's own model is not scored: %s", site, flaw)
            return None
        return outcome[1]["model"]

    def deliver(self, model: Tensors) -> list[str]:
        """Give each site its copy of the final model. Returns those that did not get it."""
        missed = []
        names = self._roster.names
        for site, outcome in self._exchange(names, DELIVER, {"model": model}, as_sent=True):
            if isinstance(outcome, Rejected):
                log.warning("%s has no copy of the model (%s); run again to send it", site, outcome)
                missed.append(site)
        return missed

    def _updates(self, verb: str, send: Groups, expect: Groups) -> Iterator[Update]:
        causes = []
        weights = cache(self._weights)  # not before the first reply: a site may just have joined
        for site, outcome in self._exchange(self.names, verb, send):
            try:
                if isinstance(outcome, Rejected):
                    raise outcome
                tensors = self._accept(site, *outcome, send, expect)
            except Rejected as rejection:
                causes.append(f"{site}: {rejection}")
                self._leave_out(site, rejection)
            else:
                yield Update(site, weights()[site], tensors, outcome[0].losses)
                del tensors, outcome  # before the next reply is read
        if (sound := len(self.names) - len(causes)) < self._quorum:
            raise BelowQuorum(
                f"{sound} of {len(self.names)} sites gave a sound reply, and {self._quorum} "
                f"must ({'; '.join(causes)})"
            )

    def _accept(
        self, site: str, reply: Reply, tensors: Groups, send: Groups, expect: Groups
    ) -> Groups:
        if reply.examples != (examples := self._examples(site)):
            raise Rejected(f"it claims {reply.examples} examples, not {examples} as before")
        tensors = self._contents(reply, tensors, send, expect)
        if reply.kept_state:
            self.accepted[site] = reply.turn
        if reply.losses:
            self.rows[site] |= {"loss": sum(reply.losses.values()), "losses": reply.losses}
        if reply.on_target:
            self.rows[site]["on_target"] = reply.on_target
        return tensors

    def _examples(self, site: str) -> int:
        return self._roster.hellos[site].counts["images"]

    def _weights(self) -> dict[str, float]:
        known = {site: self._examples(site) for site in self._roster.hellos if site in self.names}
        return site_weights(known, self._options, self._quorum)

    def _contents(self, reply: Reply, tensors: Groups, send: Groups, expect: Groups) -> Groups:
        if self._bits < 32:
            check_tensors(tensors, compressed_like(expect, self._bits), {})
            tensors = decompress(tensors, expect, send.get("model", {}))
        check_tensors(tensors, expect, self._roles)
        return tensors

    def _leave_out(self, site: str, rejection: Rejected) -> None:
        self.rows[site] |= {"status": "left-out", "cause": str(rejection)}
        if rejection.fault is Fault.STATE_LOST:  # it starts afresh, or it could never rejoin
            self.accepted.pop(site, None)
            self.lost_state.add(site)
        log.warning("round %d: %s is left out: %s", self._template.round, site, rejection)

    def _exchange(
        self, names: Sequence[str], verb: str, send: Groups, **how: Any
    ) -> Iterator[tuple[str, tuple[Reply, Groups] | Rejected]]:
        self._exchanges += 1
        turn = f"{self._template.round}-{self._exchanges}"
        requests = {
            site: self._template.model_copy(
                update={"verb": verb, "turn": turn, **how}
                | {"accepted": self.accepted.get(site)}
                | {"keep": tuple(turns[site] for turns in self._turns if site in turns)}
            )
            for site in names
        }
        buffer = pack(send)
        for site, outcome in self._roster.exchange(requests, buffer):
            self._logs.relay(site)
            if isinstance(outcome, Rejected):
                yield site, outcome
                continue
            row = self.rows[site]
            row["seconds"] = round(row["seconds"] + outcome[0].seconds, 3)
            row["bytes_down"] += len(buffer)
            row["bytes_up"] += outcome[2]
            yield site, outcome[:2]
            del outcome
