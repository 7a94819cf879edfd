"""FADA at a site. The target is public, so both domains' features are computed here."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedsilo_core.errors import UserError
from fedsilo_core.seeds import derive_seed
from fedsilo_core.wire import Groups
from models.task import Batch, Forward, Instances
from strategies.base import SiteHalf
from strategies.fada.adversaries import Alignment, Disentanglement

Network = TypeVar("Network", bound=nn.Module)


class AdversarialSite(SiteHalf):
    def begin(self) -> None:
        self.wants_target = bool(self.options.alignment)
        self._networks: Any = nn.ModuleDict()

    def extra_loss(self, forward: Forward, batch: Batch, step: int) -> dict[str, Tensor]:
        options, work = self.options, self.work
        target = self._target_features(batch) if options.alignment else None
        terms = {}
        # The task's next micro-batch must find the generator as the last one left it.
        with torch.random.fork_rng([]), torch.autocast(work.device.type, enabled=False):
            torch.default_generator.manual_seed(derive_seed(work.seed, "fada", step))
            if target is not None:
                alignment = self._network("alignment", lambda: Alignment(target.shape[1]))
                terms["alignment"] = options.alignment * alignment(forward.features, target)
            if options.disentanglement:
                terms |= self._disentangle(forward.instances)
        # From 0 to 1 (Ganin and Lempitsky 2015): untrained critics would only add noise.
        ramp = math.tanh(5 * (step + 1) / work.task.training.steps(1))
        return {f"fada_{name}": ramp * term for name, term in terms.items()}

    def gradients(self, step: int) -> None:
        if "disentanglement" in self._networks:
            self._networks["disentanglement"].step()

    def finish(self, reply: Groups) -> Groups:
        self.memory = self.memory | self._networks.state_dict()
        return reply

    def _target_features(self, batch: Batch) -> Tensor:
        """As they are when predicting, which also leaves BatchNorm's statistics alone."""
        features = self.work.task.features(self.work.model.eval(), batch.target_images)
        self.work.model.train()
        return features

    def _disentangle(self, instances: Instances | None) -> dict[str, Tensor]:
        if instances is None:
            raise UserError("this task has no labelled features; set `disentanglement` to 0")
        counted = instances.labels >= 0
        features, labels = instances.features[counted], instances.labels[counted]
        if not len(labels):
            return {}
        network = self._network(
            "disentanglement", lambda: Disentanglement(features.shape[1], instances.classes)
        )
        options = self.options
        weights = {"information": options.information, "reconstruction": options.reconstruction}
        return {
            name: options.disentanglement * weight * term
            for name, term in network(features, labels).items()
            if (weight := weights.get(name, 1))
        }

    def _network(self, name: str, build: Callable[[], Network]) -> Network:
        """Built at first use, when the features' width is known, and kept from round to round."""
        if name not in self._networks:
            network = self._networks[name] = build().to(self.work.device)
            keys = network.state_dict()
            if kept := {
                k: self.memory[f"{name}.{k}"] for k in keys if f"{name}.{k}" in self.memory
            }:
                network.load_state_dict(kept)
        found: Network = self._networks[name]
        return found
