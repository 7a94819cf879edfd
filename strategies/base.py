"""What a strategy is: options, a server half and a site half, which share no memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Protocol

import torch
from pydantic import Field
from torch import Tensor, nn

from data.dataset import Sample
from fedsilo_core.hardware import Precision, autocast
from fedsilo_core.seeds import generator
from fedsilo_core.settings import Settings, Share
from fedsilo_core.wire import Groups, Tensors
from models.roles import Role
from models.task import Batch, Forward, Task, Weighting, device_of


@dataclass(frozen=True)
class Needs:
    """What a strategy asks of an experiment. A pairing that lacks it is refused."""

    target: bool = False
    """Unlabelled target images."""
    norm_layers: bool = False
    """BatchNorm layers that training changes."""
    protocol: type | None = None
    """An optional protocol that the task must implement."""
    server_device: bool = False
    """The server runs models."""
    single_updates: bool = False
    """The server looks at each site's update, not only at their sum."""
    sites: int = 1


@dataclass(frozen=True)
class Workspace:
    """What either half works with. Each machine has its own."""

    task: Task
    model: nn.Module
    """On the device. The server half may load any weights into it."""
    roles: Mapping[str, Role]
    target: Sequence[Sample]
    """The unlabelled target images; `task.images.load` reads them."""
    seed: int
    batch_size: int
    local_steps: int
    precision: Precision

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def trainable(self) -> list[str]:
        """The names of the tensors that have gradients."""
        return [key for key, role in self.roles.items() if role.has_gradient]

    def parameters(self) -> Tensors:
        """Those tensors of `model` itself, by name."""
        return {key: self.model.get_parameter(key) for key in self.trainable}

    def rate_factor(self, round_number: int) -> float:
        """The schedule's multiple of the learning rate in the middle of a round."""
        before = (round_number - 1) * self.local_steps
        return self.task.training.rate_factor(before + self.local_steps // 2)

    def target_batches(self, count: int, *stream: int | str) -> Iterator[list[Tensor]]:
        """Up to `count` target images, a forward pass at a time. `stream` names the draw."""
        rows = generator(self.seed, *stream).permutation(len(self.target))[:count]
        size = self.task.training.micro_batch or self.batch_size
        for start in range(0, len(rows), size):
            yield self.task.images.load([self.target[row] for row in rows[start : start + size]])

    def autocast(self) -> AbstractContextManager[object]:
        return autocast(self.device, self.precision)


@dataclass(frozen=True)
class State:
    """All that the server half carries between rounds. It is checkpointed, so never change it."""

    model: Tensors
    """The global model, without its frozen tensors."""
    memory: Groups = field(default_factory=dict)
    """The strategy's own tensors, such as a momentum."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """Each site's share in the last aggregation, for the report."""
    round: int = 0
    """The round under way, from 1."""

    def next(
        self,
        model: Tensors,
        memory: Groups | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> "State":
        """`model` and `memory` update the old ones, so what a rule leaves alone stays."""
        memory = self.memory | (memory or {})
        return replace(self, model=self.model | model, memory=memory, weights=weights or {})


@dataclass(frozen=True)
class Update:
    """One site's checked reply."""

    site: str
    weight: float
    """The site's share of the whole federation, by `weighting`."""
    tensors: Groups
    losses: Mapping[str, float] = field(default_factory=dict)

    @property
    def model(self) -> Tensors:
        return self.tensors["model"]


class Sites(Protocol):
    """The server half's only way to the sites."""

    names: Sequence[str]

    def call(self, verb: str, send: Groups, expect: Groups) -> Iterator[Update]:
        """Ask every site, and yield the sound replies one at a time, in name order.

        The verb `train` runs the local loop from `send["model"]`; any other goes to
        `SiteHalf.answer`. A reply must have the names, shapes and dtypes of `expect`. With too
        few sound replies the iterator raises at its end, and the round starts again.
        """
        ...


class SiteHalf:
    """Optional hooks on the one local loop. It is made anew for each message."""

    wants_target = False
    """Whether each batch must hold unlabelled target images."""

    def __init__(self, options: Any, work: Workspace, received: Groups, memory: Tensors) -> None:
        self.options = options
        self.work = work
        self.received = received
        """All that the server half sent, on the CPU."""
        self.memory = memory
        """Stays at the site. Changes count once the server has accepted the reply."""

    @classmethod
    def local_keys(cls, roles: Mapping[str, Role]) -> set[str]:
        """Tensors of which the site keeps its own. Only `finish` can add them to a reply."""
        return set()

    def begin(self) -> None:
        """The model holds the round's weights."""

    def images(self, batch: Batch) -> Batch:
        """Once a step, before the task's own augmentation."""
        return batch

    def extra_loss(self, forward: Forward, batch: Batch, step: int) -> dict[str, Tensor]:
        """Named terms for each micro-batch, under autocast."""
        return {}

    def gradients(self, step: int) -> None:
        """Once a step, when the gradients are complete and not yet clipped."""

    def finish(self, reply: Groups) -> Groups:
        """What to send, given `{"model": …}`."""
        return reply

    def answer(self, verb: str) -> Groups:
        """The reply to an exchange other than training."""
        raise NotImplementedError(f"{type(self).__name__} does not answer '{verb}'")


class Strategy:
    """The server half. Override `aggregate`, or `round` to send more or to ask more than once.

    Keep nothing on `self` between rounds: what is not in the `State` is lost on resume.
    """

    class Options(Settings):
        """The table `[strategy-options]`."""

        weighting: Weighting | None = Field(
            None, description="sites count equally, or by examples; the default is the task's"
        )
        max_site_share: Annotated[Share, Field(gt=0, lt=1)] = Field(
            0.5, description="the most that a site can weigh by the count that it claims"
        )

    Site: ClassVar[type[SiteHalf]] = SiteHalf
    needs: Needs = Needs()
    """May be a property that depends on the options."""
    sends: ClassVar[str] = "the model"
    """What leaves a site, in words."""

    options: Any
    work: Workspace
    """Set before the first round."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def caveat(cls, local_steps: int) -> str:
        """What a reader must know to judge this strategy's scores. Reports show it."""
        return ""

    def round(self, state: State, sites: Sites) -> State:
        local = self.Site.local_keys(self.work.roles)
        shared = {key: tensor for key, tensor in state.model.items() if key not in local}
        return self.aggregate(state, sites.call("train", {"model": state.model}, {"model": shared}))

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        raise NotImplementedError(f"{type(self).__name__} must define `aggregate` or `round`")
