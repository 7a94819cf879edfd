"""A deployed site's task loop: it takes messages from the SuperLink to the installed ClientApp."""

import itertools
import time

from flwr.app import Context, Message, RecordDict

from client_app import ledger
from client_app.app import KIT, app
from client_app.flower_internals import (
    LinkError,
    NotActivated,
    NotAuthenticated,
    NotTrusted,
    RunIsOver,
    SuperNode,
)
from client_app.members import MEMBERS_FILE
from client_app.records import KEEP, REUSE, TICKET, from_records
from client_app.site_folder import SITE_FILE, STATE, SiteFolder
from fedsilo_core.digest import code_digest
from fedsilo_core.errors import UserError
from fedsilo_core.files import read_text, write_atomically
from fedsilo_core.logs import log
from fedsilo_core.pacing import pause_after

_SECONDS_BETWEEN_TRIES = 2


class SiteService:
    def __init__(self, folder: SiteFolder) -> None:
        code_digest()  # of the code that is loaded, whatever an upgrade later puts on the disk
        members = folder.members()
        self._folder, self._address = folder, members.address
        self._node = SuperNode(members.address, members.ca, folder.key())
        self._node_file = folder.path / STATE / "node"
        self._kept: dict[object, bytes] = {}
        self._answered: dict[object, RecordDict] = {}

    def serve(self) -> None:
        """Until it is interrupted or refused. It outlasts the coordinator's restarts."""
        try:
            while True:
                node = self._connect()
                log.info("connected to %s; waiting for work", self._address)
                try:
                    self._work(node)
                except LinkError as error:
                    log.warning("lost the connection to %s (%s)", self._address, error)
        finally:
            self._disconnect()

    def _connect(self) -> int:
        was_refused = False
        for attempt in itertools.count():
            self._disconnect()
            try:
                node = self._node.go_online()
                break
            except (NotTrusted, NotActivated, NotAuthenticated) as refusal:
                # Once may only mean that the link came back after the node failed to sign off.
                if was_refused:
                    raise UserError(self._explain(refusal)) from None
                was_refused = True
            except LinkError as error:
                was_refused = False
                if not attempt:
                    log.warning("cannot reach %s (%s); trying on", self._address, error)
                time.sleep(_SECONDS_BETWEEN_TRIES)
        write_atomically(self._node_file, str(node).encode())
        return node

    def _disconnect(self) -> None:
        if self._node_file.exists() and (node := read_text(self._node_file)).isdigit():
            self._node.go_offline(int(node))

    def _work(self, node: int) -> None:
        context = Context(0, node, {KIT: str(self._folder.path)}, RecordDict(), {})
        idle_since = time.monotonic()
        while True:
            try:
                if message := self._node.receive():
                    self._node.reply(self._answer(message, context))
                    idle_since = time.monotonic()
            except RunIsOver:
                log.debug("dropped a message of a run that is over")
            except (ValueError, KeyError, TypeError) as error:
                log.warning("dropped a message that is not fedsilo's (%r)", error)
            message = None
            time.sleep(pause_after(idle_since))

    def _answer(self, message: Message, context: Context) -> Message:
        """Under the same policy, a repeat gets the ready reply: a broken link costs no training."""
        fields = message.content.config_records["fields"]
        flat = message.content.array_records["tensors"]["flat"]
        if KEEP in fields:
            self._kept = {fields[KEEP]: flat.data}
        asked = fields[TICKET], (self._folder.path / SITE_FILE).read_bytes()
        if asked in self._answered:
            ledger.record(self._folder.path, None, "repeat", from_records(self._answered[asked]))
        else:
            if REUSE in fields:
                if fields[REUSE] not in self._kept:  # going online anew makes the server send it
                    raise LinkError("a message refers to a model from before this start")
                flat.data = self._kept[fields[REUSE]]
            self._answered.clear()
            self._answered[asked] = app(message, context).content
        return Message(self._answered[asked], reply_to=message)

    def _explain(self, refusal: LinkError) -> str:
        if isinstance(refusal, NotTrusted):
            return (
                f"{self._address} is not the coordinator that the certificate in "
                f"{self._folder.path / MEMBERS_FILE} vouches for, so nothing was sent. Check that "
                f"file, and that no firewall inspects TLS on the way ({refusal})"
            )
        if isinstance(refusal, NotActivated):
            return (
                "the coordinator does not accept this site's key: it is not enrolled, has been "
                "revoked, or is in use by a copy of this kit"
            )
        return (
            "the coordinator does not accept this site's signature; check this machine's clock, "
            "which may be at most 5 seconds ahead of the coordinator's, or 5 minutes behind"
        )
