"""Adversarial training (Madry et al. 2018), which Woods et al. (2019) use for legible changes.

It wraps any task's learner and stays within a site's own steps, so it suits every strategy.
"""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedsilo_core.hardware import to_device
from models.backbones import Backbone
from models.explain.changes import WHITE, is_grey, rms, slopes, unit, without_colour
from models.task import Batch, Forward, Learner, device_of
from models.training import TrainingSettings

_TRAVEL = 2.5  # the steps add up to this many budgets, so that later ones can turn along the edge


class RobustLearner(Learner):
    """Trains on a share of the views after a change that raises the task's own loss.

    A learner makes its views itself, so the changes are added where those enter the backbone.
    """

    def __init__(self, learner: Learner, model: nn.Module, training: TrainingSettings) -> None:
        self._learner, self._model, self._training = learner, model, training
        self._backbone = next(part for part in model.modules() if isinstance(part, Backbone))

    def wants_target(self, step: int) -> bool:
        return self._learner.wants_target(step)

    def forward(self, batch: Batch, step: int) -> Forward:
        with self._adding(self._attack(batch, step)):
            return self._learner.forward(batch, step)

    def after_step(self, step: int) -> None:
        self._learner.after_step(step)

    def companions(self) -> dict[str, nn.Module]:
        return self._learner.companions()

    def _attack(self, batch: Batch, step: int) -> list[Tensor]:
        """Projected gradient ascent. Gives a change for each of the backbone's passes."""
        training, device = self._training, device_of(self._model)
        ramp = min((step + 1) / max(training.steps(training.robust_ramp), 1), 1)
        budget = WHITE * training.robust_budget * ramp
        grey = all(map(is_grey, [*batch.images, *batch.target_images]))
        changes: list[Tensor] = []
        for _ in range(training.robust_steps):
            with self._rehearsal(), self._adding(changes):
                losses = self._learner.forward(batch, step).losses.values()
                found = slopes(torch.stack([loss.float() for loss in losses]).sum(), changes)
                del losses  # and with them the graph, before the next one is built
            for index, slope in enumerate(found):
                ascent = unit(without_colour(slope) if grey else slope)
                moved = changes[index].detach() + _TRAVEL * budget / training.robust_steps * ascent
                changes[index] = (moved * (budget / rms(moved)).clamp(max=1)).requires_grad_()
        # A generator of its own leaves the learner's next draws as they were rehearsed.
        luck = torch.Generator().set_state(torch.get_rng_state())
        luck.manual_seed(int(torch.randint(2**62, (), generator=luck)))
        draws = (torch.rand(len(change), 1, 1, 1, generator=luck) for change in changes)
        return [
            change.detach() * to_device(draw < training.robust_share, device)
            for change, draw in zip(changes, draws, strict=True)
        ]

    @contextlib.contextmanager
    def _adding(self, changes: list[Tensor]) -> Iterator[None]:
        """Add `changes[n]` to the input of the n-th pass that trains. Missing ones start at 0."""
        passes, student = itertools.count(), self._backbone

        def add(backbone: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            # A teacher that is copied from the model meanwhile inherits this hook. If the hook
            # held `self`, that cycle would keep every round's teacher in memory.
            if backbone is not student or not torch.is_grad_enabled():
                return inputs
            (pixels, *others), number = inputs, next(passes)
            if number == len(changes):
                changes.append(torch.zeros_like(pixels, dtype=torch.float32, requires_grad=True))
            return (pixels + changes[number]).clamp(0, WHITE), *others

        with student.register_forward_pre_hook(add):
            yield

    @contextlib.contextmanager
    def _rehearsal(self) -> Iterator[None]:
        """Afterwards the same views are drawn again, and BatchNorm's statistics have not moved."""
        device = device_of(self._model)
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        for buffer, before in buffers:
            buffer.copy_(before)
