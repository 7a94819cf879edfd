"""Updates as integers that can be summed under masks.

The model's matrices, which are nearly all of an update, take 32 bits a change. All else takes 64:
a variance may move by thousands, and a gradient may be far below a millionth.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from client_app.messages import Fault, SiteFault
from fedsilo_core.digest import digest
from fedsilo_core.wire import Groups, Tensors

_CHECK_VALUES = 4  # zeros at each vector's end, which sum to zero only if the masks cancel


class Width(NamedTuple):
    name: str
    integer: torch.dtype
    real: torch.dtype
    fraction_bits: int

    @property
    def limit(self) -> float:
        """The sites' shares sum to 1, so values below this cannot overflow the sum."""
        return float(2 ** (8 * self.integer.itemsize - 2 - self.fraction_bits))


NARROW = Width("narrow", torch.int32, torch.float32, 22)
WIDE = Width("wide", torch.int64, torch.float64, 36)


def layout_digest(groups: Groups) -> str:
    """Of the names, shapes and types, which the server cannot see in a masked update."""
    return digest(
        [[group, key, *tensor.shape, str(tensor.dtype)] for group, key, tensor in _sorted(groups)]
    )


def flat_changes(update: Groups, start: Mapping[str, Tensor]) -> Tensors:
    """A vector for each width. The group `model` counts from `start`, the model that was sent."""
    vectors = {}
    for width in (NARROW, WIDE):
        vectors[width.name] = vector = torch.zeros(_length(update, width), dtype=width.real)
        for group, key, tensor, place in _places(update, width):
            change = vector[place].view(tensor.shape).copy_(tensor)
            if group == "model" and key in start:
                change.sub_(start[key])
            if change.numel() and (most := max(map(abs, torch.aminmax(change)))) >= width.limit:
                raise SiteFault(
                    Fault.OVERFLOW,
                    f"{group}/{key} has a change of {most:.3g}, and a masked sum holds less than "
                    f"{width.limit:g}; a lower `training.learning-rate` may help",
                )
    return vectors


def to_integers(changes: Tensors, share: float) -> Tensors:
    """A site's part of the weighted mean. It uses up `changes`."""
    return {
        width.name: changes[width.name]
        .mul_(share * 2**width.fraction_bits)
        .round_()
        .to(width.integer)
        for width in (NARROW, WIDE)
    }


def empty_sum(like: Groups) -> Tensors:
    return {w.name: torch.zeros(_length(like, w), dtype=w.integer) for w in (NARROW, WIDE)}


def masks_cancelled(total: Tensors) -> bool:
    return not any(vector[-_CHECK_VALUES:].any() for vector in total.values())


def from_integers(total: Tensors, like: Groups, start: Mapping[str, Tensor], sites: int) -> Groups:
    """The weighted mean of the updates, with the names, shapes and types of `like`."""
    mean: Groups = {}
    for width in (NARROW, WIDE):
        step = 2.0**-width.fraction_bits
        for group, key, template, place in _places(like, width):
            value = total[width.name][place].view(template.shape).to(width.real).mul_(step)
            if group == "model" and key in start:
                value.add_(start[key])
            if not template.is_floating_point():
                value.round_()
            elif width is WIDE:  # rounding must not take a variance of 0 below it
                value.masked_fill_(value.abs() < sites * step, 0)
            mean.setdefault(group, {})[key] = value.to(template.dtype)
    return mean


def _sorted(groups: Groups) -> Iterator[tuple[str, str, Tensor]]:
    return ((g, key, groups[g][key]) for g in sorted(groups) for key in sorted(groups[g]))


def _places(groups: Groups, width: Width) -> Iterator[tuple[str, str, Tensor, slice]]:
    start = 0
    for group, key, tensor in _sorted(groups):
        is_narrow = group == "model" and tensor.ndim > 1 and tensor.is_floating_point()
        if is_narrow == (width is NARROW):
            yield group, key, tensor, slice(start, start := start + tensor.numel())


def _length(groups: Groups, width: Width) -> int:
    return sum(tensor.numel() for _, _, tensor, _ in _places(groups, width)) + _CHECK_VALUES
