"""Answers the server's messages. One worker may serve several sites in turn."""

import contextlib
import time
import traceback
from typing import Any

import torch
from pydantic import ValidationError

from client_app import ledger
from client_app.answers import ANSWERS, Asked, compute
from client_app.messages import (
    HELLO,
    MASK,
    OWN_MODEL,
    Fault,
    Refusal,
    Refused,
    Reply,
    Request,
    SiteFault,
)
from client_app.session import Session, admit
from client_app.site_folder import SiteFile, SiteFolder
from fedsilo_core.digest import full_digest
from fedsilo_core.errors import UserError
from fedsilo_core.files import DISK_FULL
from fedsilo_core.hardware import is_out_of_memory
from fedsilo_core.logs import log
from fedsilo_core.wire import Groups, Packet

_NO_METRICS: dict[str, Any] = {"losses": {}, "scores": {}, "on_target": {}}


class Worker:
    def __init__(self) -> None:
        self._session: Session | None = None
        self._threads = torch.get_num_threads()

    def handle(self, packet: Packet, folder: SiteFolder) -> Packet:
        """Never raises: an exception's text may name a patient's file, so only a code leaves."""
        request = None
        with folder.logging():
            try:
                request = _read(packet)
                return _release(folder, request, *self._answer(request, packet, folder))
            except Exception as error:
                fault, detail = _diagnose(error)
                log.debug("%s", traceback.format_exc())
                log.error("%s", " ".join(detail.split()))
                refusal = error.refusal if isinstance(error, Refused) else None
                reply = Reply(fault=fault, refusal=refusal).packet()
        if folder.deployed:
            with contextlib.suppress(OSError):  # the fault may be that the disk is full
                ledger.record(folder.path, request, "fault", reply)
        return reply

    def _answer(self, request: Request, packet: Packet, folder: SiteFolder) -> tuple[Reply, Groups]:
        started = time.monotonic()
        threads = request.threads or self._threads
        torch.set_num_threads(min(threads, self._threads) if folder.deployed else threads)
        file = folder.read_file()  # for each message, so that an edit counts at once
        session = self._session_for(request, packet, folder, file)
        silo = session.silo(folder, file)
        answer = ANSWERS.get(request.verb, compute)
        fields, tensors = answer(Asked(session, silo, folder, file, request, packet))
        seconds = time.monotonic() - started
        reply = Reply(
            site=silo.name, round=request.round, turn=request.turn, seconds=seconds, **fields
        )
        return reply, tensors

    def _session_for(
        self, request: Request, packet: Packet, folder: SiteFolder, file: SiteFile
    ) -> Session:
        """Of a job that the site admits now."""
        if request.verb == HELLO:
            # Simulated sites share a session. A deployed one reads its data anew for each start.
            digest = full_digest(packet.header, packet.buffer)
            if folder.deployed or not self._session or self._session.digest != digest:
                self._session = None  # frees the last run's model first
                self._session = Session(packet, folder, file)
            folder.save_handshake(request.run, packet)
        elif not self._session or self._session.run != request.run:
            self._session = None
            self._session = Session(folder.load_handshake(request.run), folder, file)
        elif folder.deployed:
            admit(self._session.job, folder, file)
        return self._session


def _read(packet: Packet) -> Request:
    try:
        return Request.model_validate_json(packet.header)
    except ValidationError:
        raise Refused(Refusal.VERSION) from None


def _release(folder: SiteFolder, request: Request, reply: Reply, tensors: Groups) -> Packet:
    """The one way out of a deployed site: past its policy, and into its ledger."""
    if not folder.deployed:
        return reply.packet(tensors)
    policy = folder.policy()  # anew: it may have been edited while the site trained
    if "metrics" not in policy.payloads:
        reply = reply.model_copy(update=_NO_METRICS)
    policy.allow(kind := _kind(request, reply, tensors))
    packet = reply.packet(tensors)
    ledger.record(folder.path, request, kind, packet)
    log.info("round %d: sending %s (%d bytes)", request.round, kind, len(packet))
    return packet


def _kind(request: Request, reply: Reply, tensors: Groups) -> str:
    if tensors:
        return {MASK: "masked-update", OWN_MODEL: "own-model"}.get(request.verb, "update")
    if reply.hello:
        return "counts"
    if reply.offer:
        return "offer"
    return "metrics" if reply.scores else "receipt"


def _diagnose(error: Exception) -> tuple[Fault, str]:
    if isinstance(error, SiteFault):
        return error.fault, str(error)
    if isinstance(error, UserError):
        return Fault.SETUP, str(error)
    if is_out_of_memory(error):
        return Fault.OUT_OF_MEMORY, (
            "out of memory; lower `training.micro-batch`, which keeps the batch size, or run "
            "fewer sites at once with `resources.clients`"
        )
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return Fault.DISK_FULL, f"the disk is full: cannot write {error.filename}"
    return Fault.INTERNAL, f"{type(error).__name__}: {error}"
