"""Answers the server's messages. One worker may serve several sites in turn."""

import time
import traceback
from typing import Any

import torch

from client_app.local_loop import train_round
from client_app.messages import (
    EVALUATE,
    HELLO,
    OWN_MODEL,
    TRAIN,
    Fault,
    Hello,
    Reply,
    Request,
    SiteFault,
)
from client_app.session import Session
from client_app.silo import Silo
from client_app.site_folder import SiteFolder
from fedsilo_core.errors import UserError
from fedsilo_core.files import DISK_FULL
from fedsilo_core.hardware import choose_device, has_bfloat16, is_out_of_memory
from fedsilo_core.logs import log
from fedsilo_core.seeds import derive_seed
from fedsilo_core.wire import Groups, Packet, unpack
from models.roles import copy_tensors, load_tensors, moving_keys
from models.task import device_of
from strategies.base import Workspace

Answer = tuple[dict[str, Any], Groups]


class Worker:
    def __init__(self) -> None:
        self._session: Session | None = None
        self._threads = torch.get_num_threads()

    def handle(self, packet: Packet, folder: SiteFolder) -> Packet:
        """Never raises: an exception's text may name a patient's file, so only a code leaves."""
        with folder.logging():
            try:
                return self._answer(packet, folder)
            except Exception as error:
                fault, detail = _diagnose(error)
                log.debug("%s", traceback.format_exc())
                log.error("%s", " ".join(detail.split()))
                return Reply(fault=fault).packet()

    def _answer(self, packet: Packet, folder: SiteFolder) -> Packet:
        started = time.monotonic()
        request = Request.model_validate_json(packet.header)
        torch.set_num_threads(request.threads or self._threads)
        if request.verb == HELLO:
            folder.save_handshake(request.run, packet)
        if self._session is None or self._session.run != request.run:
            self._session = None  # frees the last run's model first
            device = choose_device(folder.read_file().device)
            self._session = Session(folder.load_handshake(request.run), device)
        silo = self._session.silo(folder)
        if request.verb == HELLO:
            fields, tensors = _greet(self._session, silo)
        elif request.verb == OWN_MODEL:
            fields, tensors = {}, folder.load_own_model(request.run, request.round)
        else:
            fields, tensors = _work(self._session, silo, folder, request, unpack(packet.buffer))
        seconds = time.monotonic() - started
        reply = Reply(
            site=silo.name, round=request.round, turn=request.turn, seconds=seconds, **fields
        )
        return reply.packet(tensors)


def _greet(session: Session, silo: Silo) -> Answer:
    for dataset in filter(None, (silo.train, silo.val)):
        dataset.report()
    device = device_of(session.model)
    hello = Hello(
        counts=silo.train.counts,
        digests=dict(session.digests),
        device=device.type,
        threads=torch.get_num_threads(),
        bfloat16=has_bfloat16(device),
        validates=silo.val is not None,
    )
    return {"hello": hello}, {}


def _work(
    session: Session, silo: Silo, folder: SiteFolder, request: Request, received: Groups
) -> Answer:
    task, model, job = session.task, session.model, session.job
    work = Workspace(
        task, model, session.roles, silo.target, job.seed, job.batch_size, job.local_steps,
        request.precision,
    )  # fmt: skip
    moving = moving_keys(session.roles)
    local = session.strategy.Site.local_keys(session.roles)
    state = {} if request.as_sent else folder.load_state(request.run, request.accepted)
    if "model" in received or request.verb in (TRAIN, EVALUATE):
        load_tensors(model, {key: received["model"][key] for key in moving})
    load_tensors(model, state.get("local", {}))

    def show(step: int, loss: float | None = None) -> None:
        folder.show_progress(verb=request.verb, round=request.round, step=step, loss=loss)

    show(0)
    torch.manual_seed(derive_seed(job.seed, silo.name, request.turn))
    if request.verb == EVALUATE:
        with work.autocast():
            scores = task.evaluate(model, silo.val.samples, final=request.final) if silo.val else {}
        return {"scores": scores}, {}

    half = session.strategy.Site(session.options, work, received, state.get("strategy", {}))
    fields: dict[str, Any] = {"examples": len(silo.train.samples)}
    if request.verb == TRAIN:
        with work.autocast():
            learner = task.learner(model.train(), silo.train, state.get("learner", {}))
        fields["losses"] = train_round(
            work, learner, half, silo.name, silo.train.samples, request.round, show
        )
        tensors = half.finish({"model": copy_tensors(model, set(moving) - local)})
        state |= {"learner": learner.memory(), "local": copy_tensors(model, local)}
        if request.keep_model:
            folder.save_own_model(request.run, request.round, copy_tensors(model, moving))
        if test := session.target_test(folder):
            own = {"student": model} | learner.companions()
            with work.autocast():
                fields["on_target"] = {name: task.evaluate(own[name], test) for name in own}
    else:
        tensors = half.answer(request.verb)
    state["strategy"] = half.memory
    if any(state.values()):
        folder.save_state(request.run, request.turn, state, [request.accepted, *request.keep])
        fields["kept_state"] = True
    return fields, tensors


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
