"""What the server and a site say to each other. A reply holds tensors, counts and metrics only."""

import enum
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn

from fedsilo_core.digest import code_digest, digest
from fedsilo_core.hardware import Precision
from fedsilo_core.settings import Count, NonNegative, Settings, Whole
from fedsilo_core.wire import Groups, Packet
from models.task import Scores, Task, TaskSpec

HELLO, TRAIN, EVALUATE, OWN_MODEL = "hello", "train", "evaluate", "own-model"
MASK, DELIVER = "mask", "deliver"
LEAST_COHORT = 3
"""Of two sites, each could subtract its own update from the sum."""
Payload = Literal["metrics", "masked-update", "update", "own-model"]
Bits = Literal[32, 16, 8]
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
    OVERFLOW = "overflow"  # of a masked sum
    REFUSED = "refused"
    # The transport speaks for the site:
    RESTARTS = "restarts"
    REVOKED = "revoked"
    INTERNAL = "internal"


class Refusal(enum.StrEnum):
    """Why a site will not do as asked. Only this code travels; each end has the words."""

    VERSION = "version"
    TASK = "task"
    STRATEGY = "strategy"
    SITE_HALF = "site-half"
    PATH = "path"
    UPDATE = "update"
    MASKED_UPDATE = "masked-update"
    OWN_MODEL = "own-model"
    PATIENTS = "patients"
    TARGET = "target"
    PEERS = "peers"
    COHORT = "cohort"
    COHORT_SIZE = "cohort-size"
    MASKED_BEFORE = "masked-before"

    @property
    def advice(self) -> str:
        return _ADVICE[self]


def _add(what: str, key: str) -> str:
    return f"To allow it, the site's owner adds {what} to `{key}` under [policy] in its site.toml"


_ADVICE = {
    Refusal.VERSION: "it cannot read the message; it needs the server's version of fedsilo",
    Refusal.TASK: f"this task is not allowed. {_add('the task', 'tasks')}",
    Refusal.STRATEGY: f"this strategy is not allowed. {_add('its name', 'strategies')}",
    Refusal.SITE_HALF: "this strategy has a site half of its own, and no equal copy is listed. "
    + _add('a copy, as "file.py:Class",', "custom-strategies"),
    Refusal.PATH: "a setting of the run names a path, and only its own file may",
    Refusal.UPDATE: "this run would see its update unmasked. " + _add('"update"', "payloads"),
    Refusal.MASKED_UPDATE: "it sends no masked updates. " + _add('"masked-update"', "payloads"),
    Refusal.OWN_MODEL: "`report.cross-site` would show its own model to the other sites. "
    + _add('"own-model"', "payloads"),
    Refusal.PATIENTS: "it has fewer patients to train on than `min-patients` under [policy] in "
    "its site.toml",
    Refusal.TARGET: "`target` in its site.toml must name a copy of this run's `target.unlabelled`",
    Refusal.PEERS: "its federation.toml lacks a key of this run's sites; it needs the "
    "coordinator's present file",
    Refusal.COHORT: "the offers of the cohort are not sound",
    Refusal.COHORT_SIZE: "the cohort is smaller than `min-cohort` under [policy] in its site.toml",
    Refusal.MASKED_BEFORE: "it has masked this update for another cohort before",
}


class SiteFault(Exception):
    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault


class Refused(SiteFault):
    def __init__(self, refusal: Refusal, detail: str = "") -> None:
        super().__init__(
            Fault.REFUSED, f"refused: {refusal.advice}" + f" ({detail})" * bool(detail)
        )
        self.refusal = refusal


class Message(Settings):
    def packet(self, tensors: Groups | None = None) -> Packet:
        return Packet.of(self.dump(), tensors)


class Job(Settings):
    """What a site needs to know of an experiment. It names no data."""

    spec: TaskSpec
    strategy: str
    strategy_digest: str | None = None
    """In a deployment, of a custom strategy with a site half; `strategy` is then its class."""
    strategy_options: dict[str, Any]
    seed: int
    batch_size: Count
    local_steps: Count
    trainers: tuple[str, ...] = ()
    quorum: Count = 1
    masked: bool = False
    bits: Bits = 32
    own_models: bool = False
    """Whether `OWN_MODEL` will be asked."""
    peers: dict[str, str] = {}
    """Fingerprints of the keys that will sign offers, so that a site says early if it lacks one."""
    target: str | None = None
    """In a deployment that uses the unlabelled target, the digest of its images."""

    @property
    def payloads(self) -> list[Payload]:
        """The tensors that will leave a site."""
        update: Payload = "masked-update" if self.masked else "update"
        return [update, "own-model"] if self.own_models else [update]


class Offer(Settings):
    """A site's signed word that it holds an update for a masked sum."""

    site: str
    examples: Count
    context: str
    """The digest of the job, the exchange and the tensors that the site was sent."""
    layout: str
    draw: str
    state: str
    """Keyed names of the images that it drew, and of the stored state that it started from."""
    mask_key: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """X25519, for this update alone."""
    signature: str = ""

    def signed_part(self) -> bytes:
        return b"fedsilo offer " + self.model_dump_json(exclude={"signature"}).encode()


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
    fresh: bool = False
    """Draw from the operating system's randomness, not the seed: a masked sum has failed."""
    cohort: tuple[Offer, ...] = ()
    """With `MASK`."""


class Hello(Settings):
    counts: dict[str, Whole]
    digests: dict[str, str]
    device: str
    threads: Count
    bfloat16: bool
    validates: bool = False
    min_cohort: Count = LEAST_COHORT


class Reply(Message):
    site: str = ""
    round: Whole = 0
    turn: str = ""
    fault: Fault | None = None
    refusal: Refusal | None = None
    hello: Hello | None = None
    offer: Offer | None = None
    fresh: bool = False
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
