"""What a site does for each verb."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from client_app.cohort import CohortMember
from client_app.compression import compress
from client_app.local_loop import train_round
from client_app.messages import DELIVER, EVALUATE, HELLO, MASK, OWN_MODEL, TRAIN, Hello, Request
from client_app.session import Session
from client_app.silo import Silo
from client_app.site_folder import MODELS, SiteFile, SiteFolder
from fedsilo_core.hardware import has_bfloat16
from fedsilo_core.logs import log
from fedsilo_core.seeds import derive_seed
from fedsilo_core.wire import Groups, Packet, unpack
from models.roles import copy_tensors, load_tensors, moving_keys
from models.saved import save_model
from models.task import device_of
from strategies.base import SiteHalf, Workspace

Answer = tuple[dict[str, Any], Groups]
"""The fields of the reply, and its tensors."""


@dataclass(frozen=True)
class Asked:
    session: Session
    silo: Silo
    folder: SiteFolder
    file: SiteFile
    request: Request
    packet: Packet

    def member(self) -> CohortMember:
        return CohortMember(self.session, self.silo, self.folder, self.request)

    def show(self, step: int, loss: float | None = None) -> None:
        request = self.request
        self.folder.show_progress(verb=request.verb, round=request.round, step=step, loss=loss)

    def take_up(self, seed: int) -> tuple[Workspace, Groups, Groups]:
        """Put the message's model in place. Gives also all that was sent, and the site's state."""
        session, request, job = self.session, self.request, self.session.job
        received = unpack(self.packet.buffer)
        state = {} if request.as_sent else self.folder.load_state(request.run, request.accepted)
        if "model" in received or request.verb in (TRAIN, EVALUATE, DELIVER):
            moving = moving_keys(session.roles)
            load_tensors(session.model, {key: received["model"][key] for key in moving})
        load_tensors(session.model, state.get("local", {}))
        self.show(0)
        torch.manual_seed(derive_seed(seed, self.silo.name, request.turn))
        work = Workspace(
            session.task, session.model, session.roles, self.silo.target, seed, job.batch_size,
            job.local_steps, request.precision,
        )  # fmt: skip
        return work, received, state


def greet(asked: Asked) -> Answer:
    session, silo = asked.session, asked.silo
    for dataset in filter(None, (silo.train, silo.val)):
        dataset.report()
    device, policy = device_of(session.model), asked.file.binding_policy
    hello = Hello(
        counts=silo.train.counts,
        digests=dict(session.digests),
        device=device.type,
        threads=torch.get_num_threads(),
        bfloat16=has_bfloat16(device),
        validates=silo.val is not None and "metrics" in policy.payloads,
        min_cohort=policy.min_cohort,
    )
    return {"hello": hello}, {}


def evaluate(asked: Asked) -> Answer:
    work, _, _ = asked.take_up(asked.session.job.seed)
    if not (val := asked.silo.val):
        return {}, {}
    with work.autocast():
        scores = work.task.evaluate(work.model, val.samples, final=asked.request.final)
    return {"scores": scores}, {}


def compute(asked: Asked) -> Answer:
    """Training, or an exchange of the strategy's own. Either gives an update."""
    session, request, job = asked.session, asked.request, asked.session.job
    member = asked.member() if job.masked else None
    seed = member.choose_seed() if member else job.seed
    work, received, state = asked.take_up(seed)
    half = session.strategy.Site(session.options, work, received, state.get("strategy", {}))
    if request.verb == TRAIN:
        fields, update = _train(asked, work, half, state)
    else:
        fields, update = {}, half.answer(request.verb)
    images = job.batch_size * job.local_steps
    if asked.folder.deployed and images < asked.file.binding_policy.min_patients:
        fields.pop("losses", None)  # a mean over so few images is about those patients
    fields["examples"] = len(asked.silo.train.samples)
    state["strategy"], start = half.memory, received.get("model", {})
    if member:
        fields |= {"offer": member.offer(update, seed, asked.packet, start)}
        fields["fresh"] = seed != job.seed
        update = {}  # it waits on disk for its masks
    elif job.bits < 32:
        update, state["feedback"] = compress(update, start, state.get("feedback", {}), job.bits)
    if any(state.values()):
        asked.folder.save_state(request.run, request.turn, state, [request.accepted, *request.keep])
        fields["kept_state"] = True
    return fields, update


def _train(asked: Asked, work: Workspace, half: SiteHalf, state: Groups) -> Answer:
    """Updates `state`."""
    silo, request, task, model = asked.silo, asked.request, work.task, work.model
    moving, local = moving_keys(work.roles), half.local_keys(work.roles)
    with work.autocast():
        learner = task.learner(model.train(), silo.train)
    samples = silo.train.samples
    losses = train_round(work, learner, half, silo.name, samples, request.round, asked.show)
    fields: dict[str, Any] = {"losses": losses}
    update = half.finish({"model": copy_tensors(model, set(moving) - local)})
    state["local"] = copy_tensors(model, local)
    if request.keep_model:
        asked.folder.save_own_model(request.run, request.round, copy_tensors(model, moving))
    if not asked.folder.deployed and (test := asked.session.target_test(asked.file)):
        own = {"student": model} | learner.companions()
        with work.autocast():
            fields["on_target"] = {name: task.evaluate(own[name], test) for name in own}
    return fields, update


def mask(asked: Asked) -> Answer:
    return {}, {"masked": asked.member().masked_update(asked.file.binding_policy.min_cohort)}


def own_model(asked: Asked) -> Answer:
    return {}, asked.folder.load_own_model(asked.request.run, asked.request.round)


def keep_final_model(asked: Asked) -> Answer:
    session, request = asked.session, asked.request
    asked.take_up(session.job.seed)
    folder = asked.folder.path / MODELS / request.run
    origin = f"the global model after round {request.round}"
    save_model(folder, session.job.spec, copy_tensors(session.model, session.roles), origin)
    asked.folder.drop_update(request.run)
    log.info("the run is over; its model is in %s", folder)
    return {}, {}


ANSWERS: dict[str, Callable[[Asked], Answer]] = {
    HELLO: greet,
    EVALUATE: evaluate,
    MASK: mask,
    OWN_MODEL: own_model,
    DELIVER: keep_final_model,
}
