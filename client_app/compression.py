"""Updates in 16 or 8 bits, with error feedback (Seide et al. 2014; Karimireddy et al. 2019).

Each row of a matrix is rounded on a scale of its own. What rounding loses stays at the site, and
is added to the next update. Vectors are few and small, so they travel whole.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fedsilo_core.wire import Groups, Tensors

_INTEGERS = {16: torch.int16, 8: torch.int8}
_SCALES = "scales"


def compress(
    update: Groups, start: Mapping[str, Tensor], lost: Tensors, bits: int
) -> tuple[Groups, Tensors]:
    """What to send, and what it loses. The group `model` counts from `start`."""
    sent, lost = _copy(update), dict(lost)
    sent[_SCALES] = {}
    for group, key, name in _matrices(update):
        change = update[group][key].float() + lost.get(name, 0)
        if group == "model" and key in start:
            change -= start[key]
        rows = change.flatten(1)
        scales = rows.abs().amax(1, keepdim=True) / torch.iinfo(_INTEGERS[bits]).max
        steps = (rows / scales.clamp(min=torch.finfo().tiny)).round_()
        sent[group][key] = steps.to(_INTEGERS[bits]).view(change.shape)
        sent[_SCALES][name] = scales
        lost[name] = (rows - steps * scales).view(change.shape)
    return sent, lost


def compressed_like(like: Groups, bits: int) -> Groups:
    """The names, shapes and types that `compress` gives for such an update."""
    sent = _copy(like)
    sent[_SCALES] = {}
    for group, key, name in _matrices(like):
        shape = like[group][key].shape
        sent[group][key] = torch.empty(shape, dtype=_INTEGERS[bits], device="meta")
        sent[_SCALES][name] = torch.empty(shape[0], 1, device="meta")
    return sent


def decompress(sent: Groups, like: Groups, start: Mapping[str, Tensor]) -> Groups:
    update = {group: tensors for group, tensors in _copy(sent).items() if group != _SCALES}
    for group, key, name in _matrices(like):
        template = like[group][key]
        value = (sent[group][key].flatten(1) * sent[_SCALES][name]).view(template.shape)
        if group == "model" and key in start:
            value += start[key]
        update[group][key] = value.to(template.dtype)
    return update


def _matrices(groups: Groups) -> Iterator[tuple[str, str, str]]:
    for group, tensors in groups.items():
        for key, tensor in tensors.items():
            if tensor.ndim > 1 and tensor.numel() and tensor.is_floating_point():
                yield group, key, f"{group}/{key}"


def _copy(groups: Groups) -> Groups:
    return {group: dict(tensors) for group, tensors in groups.items()}
