"""FedSGD (McMahan et al. 2017): sites send a gradient, and the server takes one step a round.

The step is by the task's own optimiser, schedule and clipping, so this is pooled training on
the union of the sites' batches.
"""

from collections import defaultdict

import torch

from fedsilo_core.logs import log
from fedsilo_core.wire import Groups, Tensors
from strategies.averaging import means_of
from strategies.base import SiteHalf, Sites, State, Strategy


class GradientSite(SiteHalf):
    """Takes the mean gradient of the round's batches, all at the global model."""

    def begin(self) -> None:
        self._parameters = self.work.parameters()
        self._mean = {key: torch.zeros_like(p) for key, p in self._parameters.items()}

    def gradients(self, step: int) -> None:
        for key, parameter in self._parameters.items():
            if parameter.grad is not None:
                self._mean[key].add_(parameter.grad, alpha=1 / self.work.local_steps)
            parameter.grad = None  # without gradients, the local loop takes no step

    def finish(self, reply: Groups) -> Groups:
        buffers = {key: tensor for key, tensor in reply["model"].items() if key not in self._mean}
        return {"model": buffers, "gradient": self._mean}


class FedSgd(Strategy):
    """One optimiser step a round, on the sites' mean gradient. It needs many rounds."""

    Site = GradientSite
    sends = "its mean gradient, and BatchNorm statistics"

    @classmethod
    def caveat(cls, local_steps: int) -> str:
        return (
            f"fedsgd takes one optimiser step a round, not {local_steps}, so it learns little in "
            "few rounds. For as many steps as the other strategies take, set `local-steps` to 1 "
            f"and multiply `rounds` by {local_steps}."
        ) * (local_steps > 1)

    def round(self, state: State, sites: Sites) -> State:
        if state.round == 1 and (caveat := self.caveat(self.work.local_steps)):
            log.warning("%s", caveat)
        trainable = {key: state.model[key] for key in self.work.trainable}
        buffers = {key: tensor for key, tensor in state.model.items() if key not in trainable}
        expect = {"model": buffers, "gradient": trainable}
        means = means_of(sites.call("train", {"model": state.model}, expect))
        stepped, memory = self._step(state, means["gradient"].result())
        return state.next(means["model"].result() | stepped, memory, means["gradient"].shares())

    def _step(self, state: State, gradient: Tensors) -> tuple[Tensors, Groups]:
        """The new trainable tensors, and the optimiser's own, by its name for them."""
        work, training = self.work, self.work.task.training
        tensors = {key: state.model[key].clone() for key in gradient}
        copy_of = {parameter: tensors[key] for key, parameter in work.parameters().items()}
        optimizer = training.make_optimizer(
            group | {"params": [copy_of[parameter] for parameter in group["params"]]}
            for group in work.task.parameter_groups(work.model)
        )
        for key, tensor in tensors.items():
            tensor.grad = gradient[key]
            optimizer.state[tensor] = {
                name: by[key].clone() for name, by in state.memory.items() if key in by
            }
        training.take_step(optimizer, work.rate_factor(state.round))
        memory: Groups = defaultdict(dict)
        for key, tensor in tensors.items():
            for name, value in optimizer.state[tensor].items():
                memory[name][key] = value
        return tensors, memory
