"""What each tensor of a model is, which decides whether it travels and how it is averaged."""

import enum
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from fedsilo_core.wire import Tensors


class Role(enum.Enum):
    TRAINABLE = "trainable"
    NORM = "norm"  # the trainable scale and shift of a BatchNorm layer
    STATISTIC = "statistic"  # its running mean and variance
    COUNTER = "counter"  # integers
    FROZEN = "frozen"  # never changes, so it travels once

    @property
    def has_gradient(self) -> bool:
        return self in (Role.TRAINABLE, Role.NORM)


def roles_of(model: nn.Module) -> dict[str, Role]:
    """A buffer is frozen unless it belongs to a BatchNorm layer that `train()` switches on."""
    was_training = model.training
    model.train()
    roles = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        owner = model.get_submodule(key.rpartition(".")[0])
        is_norm = isinstance(owner, nn.modules.batchnorm._BatchNorm)
        if tensor.requires_grad:
            roles[key] = Role.NORM if is_norm else Role.TRAINABLE
        elif is_norm and owner.training and not isinstance(tensor, nn.Parameter):
            roles[key] = Role.STATISTIC if tensor.is_floating_point() else Role.COUNTER
        else:
            roles[key] = Role.FROZEN
    model.train(was_training)
    return roles


def flaw_of(key: str, tensor: Tensor, role: Role | None) -> str:
    """Why these values cannot be part of an update, if so."""
    if not tensor.numel():
        return ""
    lowest, highest = map(float, torch.aminmax(tensor))
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        return "is not finite"
    is_signless = role is Role.COUNTER or (role is Role.STATISTIC and key.endswith("var"))
    return "is negative" * (is_signless and lowest < 0)


def moving_keys(roles: Mapping[str, Role]) -> list[str]:
    """The tensors that training changes."""
    return [key for key, role in roles.items() if role is not Role.FROZEN]


def copy_tensors(model: nn.Module, keys: Iterable[str]) -> Tensors:
    """A contiguous copy on the CPU."""
    state = model.state_dict()
    return {
        key: state[key].to("cpu", copy=True, memory_format=torch.contiguous_format) for key in keys
    }


@torch.no_grad()
def load_tensors(model: nn.Module, tensors: Tensors) -> None:
    """Overwrite the named tensors and leave the others."""
    state = model.state_dict()
    for key, tensor in tensors.items():
        if tensor.shape != state[key].shape:
            raise ValueError(f"{key} has shape {tensor.shape}, not {state[key].shape}")
        state[key].copy_(tensor)
