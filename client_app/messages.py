"""What the server and a site say to each other. A reply holds tensors, counts and metrics only."""

import enum
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field
from torch import nn

from fedsilo_core.digest import code_digest, digest
from fedsilo_core.hardware import Precision
from fedsilo_core.settings import Count, NonNegative, Settings, Whole
from fedsilo_core.wire import Groups, Packet
from models.task import Scores, Task, TaskSpec

HELLO, TRAIN, EVALUATE, OWN_MODEL = "hello", "train", "evaluate", "own-model"
Key = Annotated[str, Field(pattern=r"^[0-9a-f-]{1,40}$")]
"""Names a file at a site, so it cannot hold a path."""


class Fault(enum.StrEnum):
    """All that the server learns from a failing site. The details stay in the site's log."""

    SETUP = "setup"  # its data or device cannot be used
    NON_FINITE = "non-finite"
    OUT_OF_MEMORY = "out-of-memory"
    DISK_FULL = "disk-full"
    UNKNOWN_RUN = "unknown-run"
    STATE_LOST = "state-lost"
    INTERNAL = "internal"


class SiteFault(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


class Message(Settings):
    def packet(self, tensors: Groups | None = None) -> Packet:
        return Packet.of(self.dump(), tensors)


class Job(Settings):
    """What a site needs to know of an experiment. It names no data."""

    spec: TaskSpec
    strategy: str
    strategy_options: dict[str, Any]
    seed: int
    batch_size: Count
    local_steps: Count


class Request(Message):
    verb: str
    run: Key
    job: Job | None = None
    """With the handshake, as are the frozen tensors."""
    round: Whole = 0
    turn: Key = "0"
    """Names this exchange, and the state that the site keeps from it."""
    accepted: Key | None = None
    """The turn of the last state that counts."""
    keep: tuple[Key, ...] = ()
    """The turns that checkpoints still refer to."""
    threads: Count | None = None
    precision: Precision = "auto"
    as_sent: bool = False
    """Score the model just as it is sent, without the site's own tensors."""
    final: bool = False
    """Add the scores that are too slow for every round."""
    keep_model: bool = False
    """Keep the trained model for `OWN_MODEL`."""


class Hello(Settings):
    counts: dict[str, Whole]
    digests: dict[str, str]
    device: str
    threads: Count
    bfloat16: bool
    validates: bool = False


class Reply(Message):
    site: str = ""
    round: Whole = 0
    turn: str = ""
    fault: Fault | None = None
    hello: Hello | None = None
    examples: Whole | None = None
    seconds: NonNegative = 0.0
    kept_state: bool = False
    losses: dict[str, float] = {}
    scores: Scores = {}
    on_target: dict[str, Scores] = {}
    """Of the site's own models after training: the student, and any teacher."""


def digests(task: Task, model: nn.Module) -> Mapping[str, str]:
    """What the server and every site must agree on."""
    shapes = {key: [*value.shape, str(value.dtype)] for key, value in model.state_dict().items()}
    return {
        "code": code_digest(),
        "classes": digest(task.spec.classes),
        "tokenizer": digest(task.spec.assets),
        "shapes": digest(shapes),
    }
