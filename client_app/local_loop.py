"""The one local training loop, for every task and strategy."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from client_app.batches import batches
from client_app.messages import Fault, SiteFault
from data.dataset import Sample
from fedsilo_core.seeds import derive_seed
from models.explain.robust import RobustLearner
from models.task import Learner
from strategies.base import SiteHalf, Workspace

_SECONDS_BETWEEN_READS = 0.5
Progress = Callable[[int, float], None]
"""Takes the steps done in this round, and the latest loss."""


class LossLog:
    """Collects losses on the device, and reads them only now and then, since that waits for it."""

    def __init__(self) -> None:
        self._unread: list[tuple[int, str, Tensor]] = []
        self._by_step: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))

    def add(self, step: int, losses: dict[str, Tensor]) -> None:
        self._unread += [(step, name, loss.detach().float()) for name, loss in losses.items()]

    def read(self) -> float:
        """The last step's total. Raises at the first term that is not finite."""
        values = torch.stack([loss for _, _, loss in self._unread]).tolist()
        for (step, name, _), value in zip(self._unread, values, strict=True):
            if not math.isfinite(value):
                raise SiteFault(
                    Fault.NON_FINITE,
                    f"the loss '{name}' is {value} at step {step + 1}, so this round's work is "
                    "discarded; a lower `training.learning-rate` may help",
                )
            self._by_step[name][step] += value
        self._unread.clear()
        return sum(steps.get(step, 0.0) for steps in self._by_step.values())

    def means(self) -> dict[str, float]:
        return {name: sum(steps.values()) / len(steps) for name, steps in self._by_step.items()}


def train_round(
    work: Workspace,
    learner: Learner,
    half: SiteHalf,
    site: str,
    samples: Sequence[Sample],
    round_number: int,
    progress: Progress,
) -> dict[str, float]:
    """Train `work.model` in place, with a fresh optimiser. Returns each loss's mean."""
    training = work.task.training
    if training.robust_budget:
        learner = RobustLearner(learner, work.model, training)
    half.begin()
    optimizer = training.make_optimizer(work.task.parameter_groups(work.model))
    optimizer.zero_grad()  # a failed round may have left gradients
    steps = range((round_number - 1) * work.local_steps, round_number * work.local_steps)
    losses, last_read = LossLog(), -math.inf

    def wants_target(step: int) -> bool:
        return half.wants_target or learner.wants_target(step)

    for step, batch in batches(work, site, samples, steps, wants_target):
        # Two streams, so that a strategy's own draws leave the task's views as they are.
        torch.manual_seed(derive_seed(work.seed, site, step, "strategy"))
        batch = half.images(batch)
        torch.manual_seed(derive_seed(work.seed, site, step, "task"))
        for part in batch.split(training.micro_batch or work.batch_size):
            with work.autocast():
                forward = learner.forward(part, step)
                terms = forward.losses | half.extra_loss(forward, part, step)
            share = len(part.samples) / work.batch_size
            terms = {name: loss * share for name, loss in terms.items()}
            torch.stack([loss.float() for loss in terms.values()]).sum().backward()
            losses.add(step, terms)
        half.gradients(step)
        training.take_step(optimizer, training.rate_factor(step))
        learner.after_step(step)
        if step == steps[-1] or time.monotonic() > last_read + _SECONDS_BETWEEN_READS:
            progress(step + 1 - steps[0], losses.read())
            last_read = time.monotonic()
    _require_finite(work.model, steps[-1])
    return losses.means()


def _require_finite(model: nn.Module, step: int) -> None:
    """The last update comes after the last loss, which therefore cannot vouch for it."""
    tensors = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    if not torch.nn.utils.get_total_norm(tensors).isfinite():
        raise SiteFault(Fault.NON_FINITE, f"the weights are not finite after step {step + 1}")
