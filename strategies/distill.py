"""Ensemble distillation on the server (FedDF, Lin et al. 2020).

A mean of weights only approximates the mean of the models' outputs. The server starts from the
first and trains towards the second, on the unlabelled target.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from pydantic import Field
from torch import nn

from fedsilo_core.seeds import derive_seed
from fedsilo_core.settings import Positive, Whole
from models.optional import Distils
from models.roles import copy_tensors, load_tensors
from strategies.averaging import WeightedMean
from strategies.base import Needs, State, Strategy, Update
from strategies.target_statistics import adapt_statistics


class Distill(Strategy):
    """The mean, trained further to imitate the ensemble of the sites' models on the target."""

    class Options(Strategy.Options):
        steps: Whole | None = Field(
            None, description="the server's steps a round; if unset, half of `local-steps`"
        )
        rate: Positive = Field(0.3, description="the multiple of the sites' learning rate")
        target_images: Whole = Field(
            64, description="target images for the teachers' BatchNorm statistics; 0 for their own"
        )

    needs = Needs(target=True, protocol=Distils, server_device=True, single_updates=True)

    def aggregate(self, state: State, updates: Iterator[Update]) -> State:
        mean, teachers = WeightedMean(), []
        for update in updates:
            mean.add(update.site, update.model, update.weight)
            teachers.append(copy.deepcopy(self.work.model).requires_grad_(False))
            load_tensors(teachers[-1], update.model)
            adapt_statistics(self.work, teachers[-1], self.options.target_images)
        # In evaluation mode the student keeps the mean of the sites' statistics.
        student = self.work.model.eval()
        load_tensors(student, mean.result())
        self._train(student, teachers, state.round)
        model = mean.result() | copy_tensors(student, self.work.trainable)
        return state.next(model, weights=mean.shares())

    def _train(self, student: nn.Module, teachers: Sequence[nn.Module], number: int) -> None:
        work, training = self.work, self.work.task.training
        steps = self.options.steps
        if steps is None:
            steps = math.ceil(work.local_steps / 2)
        optimizer = training.make_optimizer(work.task.parameter_groups(student))
        factor = self.options.rate * work.rate_factor(number)
        count = min(work.batch_size, len(work.target))
        for step in range(steps):
            torch.manual_seed(derive_seed(work.seed, "distill", number, step))
            for images in work.target_batches(count, "distill", number, step):
                with work.autocast():
                    loss = cast(Distils, work.task).distillation_loss(student, teachers, images)
                (loss * len(images) / count).backward()
            # Up, since a fresh optimiser's first steps are blind, and down, to settle.
            training.take_step(optimizer, factor * math.sin(math.pi * (step + 1) / (steps + 1)))
