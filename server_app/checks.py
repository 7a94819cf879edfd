"""What a reply must be before it counts."""

from collections.abc import Mapping

import safetensors
from pydantic import ValidationError

from client_app.messages import Fault, Refusal, Reply, Request
from fedsilo_core.wire import Groups, Packet, Tensors, unpack
from models.roles import Role, flaw_of

_ADVICE = {
    Fault.OUT_OF_MEMORY: ", so lower `training.micro-batch`",
    Fault.OVERFLOW: ", so lower `training.learning-rate`",
    Fault.SETUP: ": its own log says why it cannot use its data, its device or these settings",
}
_UNHEARD: dict[Fault | None, str] = {
    Fault.RESTARTS: "it went down each time that it was asked, perhaps for lack of memory",
    Fault.REVOKED: "it has been revoked",
}
_OTHER_CODE = (
    "; a deployed site needs the server's version of fedsilo, and in a simulation, a SuperLink "
    "that another checkout started may still be running"
)


class Rejected(Exception):
    """A reply that does not count. The text is the cause, and holds nothing that a site wrote."""

    def __init__(
        self, cause: str, fault: Fault | None = None, refusal: Refusal | None = None
    ) -> None:
        super().__init__(cause)
        self.fault, self.refusal = fault, refusal


def open_reply(packet: Packet, site: str, request: Request) -> tuple[Reply, Groups]:
    try:
        reply = Reply.model_validate_json(packet.header)
        tensors = unpack(packet.buffer)
    except (ValidationError, safetensors.SafetensorError, KeyError):
        raise Rejected("its reply is malformed") from None
    if reply.fault in _UNHEARD:
        raise Rejected(_UNHEARD[reply.fault], reply.fault)
    if reply.refusal:
        raise Rejected(f"it refuses: {reply.refusal.advice}", Fault.REFUSED, reply.refusal)
    if reply.fault:
        advice = _ADVICE.get(reply.fault, "")
        raise Rejected(f"it reported the error '{reply.fault}'{advice}", reply.fault)
    if reply.site != site:
        raise Rejected("it answered under another name")
    if (reply.round, reply.turn) != (request.round, request.turn):
        raise Rejected(f"its reply is not to this exchange of round {request.round}")
    return reply, tensors


def check_hello(reply: Reply, digests: Mapping[str, str]) -> None:
    if reply.hello is None:
        raise Rejected("its reply is malformed")
    for part, expected in digests.items():
        if reply.hello.digests.get(part) != expected:
            hint = _OTHER_CODE * (part == "code")
            raise Rejected(f"its {part} digest differs from the server's{hint}", Fault.SETUP)
    if not reply.hello.counts.get("images"):
        raise Rejected("it has no training images", Fault.SETUP)


def check_tensors(found: Groups, expected: Groups, roles: Mapping[str, Role]) -> None:
    expected = {group: tensors for group, tensors in expected.items() if tensors}
    if missing := _names(expected) - _names(found):
        raise Rejected(f"the tensor {min(missing)} is missing")
    if extra := _names(found) - _names(expected):
        raise Rejected(f"there are {len(extra)} unexpected tensors")
    for group, tensors in expected.items():
        _check_group(group, found[group], tensors, roles if group == "model" else {})


def _check_group(group: str, found: Tensors, expected: Tensors, roles: Mapping[str, Role]) -> None:
    for key, template in expected.items():
        tensor, name = found[key], f"{group}/{key}"
        if tensor.shape != template.shape:
            raise Rejected(f"{name} has shape {list(tensor.shape)}, not {list(template.shape)}")
        if tensor.dtype != template.dtype:
            raise Rejected(f"{name} is {tensor.dtype}, not {template.dtype}")
        if flaw := flaw_of(key, tensor, roles.get(key)):
            raise Rejected(f"{name} {flaw}")


def _names(groups: Groups) -> set[str]:
    return {f"{group}/{key}" for group, tensors in groups.items() for key in tensors}
