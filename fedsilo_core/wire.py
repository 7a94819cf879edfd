"""The wire format: JSON fields, and all tensors in one flat safetensors buffer. No pickle."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fedsilo_core.files import FORMAT, check_format, write_atomically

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


class Damaged(Exception):
    """A stored packet does not match its checksum."""


@dataclass(frozen=True)
class Packet:
    """One serialised message. On disk: a line of format and CRC-32, the header, the buffer."""

    header: str
    buffer: bytes

    @classmethod
    def of(cls, fields: Mapping[str, Any], groups: Mapping[str, Tensors] | None = None) -> "Packet":
        return cls(json.dumps(fields), pack(groups or {}))

    def __len__(self) -> int:
        return len(self.header) + len(self.buffer)

    def save(self, path: Path) -> None:
        body = f"{self.header}\n".encode()
        checksum = zlib.crc32(self.buffer, zlib.crc32(body, FORMAT))
        write_atomically(path, b"fedsilo %d %08x\n" % (FORMAT, checksum), body, self.buffer)

    @classmethod
    def load(cls, path: Path) -> "Packet":
        with path.open("rb") as file:
            seal, body, buffer = file.readline(), file.readline(), file.read()
        found = re.fullmatch(rb"fedsilo (\d+) ([0-9a-f]{8})\n", seal)
        if not found or int(found[2], 16) != zlib.crc32(buffer, zlib.crc32(body, int(found[1]))):
            raise Damaged(f"{path} is damaged")
        check_format(int(found[1]), path)
        return cls(body.decode().removesuffix("\n"), buffer)
