"""The wire format: JSON fields, and all tensors in one flat safetensors buffer. No pickle."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

Tensors = dict[str, Tensor]
Groups = dict[str, Tensors]
"""Named sets of tensors, such as `{"model": …, "variate": …}`."""


def pack(groups: Mapping[str, Tensors]) -> bytes:
    flat = {
        f"{group}/{name}": tensor.detach().cpu().contiguous()
        for group, tensors in groups.items()
        for name, tensor in tensors.items()
    }
    # safetensors refuses two names for one memory, so repeats are copied.
    seen: set[int] = set()
    for name, tensor in flat.items():
        if (memory := tensor.untyped_storage().data_ptr()) in seen:
            flat[name] = tensor.clone()
        seen.add(memory)
    return safetensors.torch.save(flat)


def unpack(buffer: bytes) -> Groups:
    groups: Groups = {}
    for key, tensor in sorted(safetensors.torch.load(buffer).items()):
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return groups


@dataclass(frozen=True)
class Packet:
    """One serialised message, in either direction."""

    header: str
    buffer: bytes

    @classmethod
    def of(cls, fields: Mapping[str, Any], groups: Mapping[str, Tensors] | None = None) -> "Packet":
        return cls(json.dumps(fields), pack(groups or {}))

    def __len__(self) -> int:
        return len(self.header) + len(self.buffer)
