"""A backbone's weights from a local checkpoint: all of them, or a clear refusal."""

import argparse
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from fedsilo_core.errors import UserError


def load_weights(body: nn.Module, name: str, path: Path) -> None:
    """The file may nest its tensors, put a prefix before their names, and hold others too."""
    stored = dict(_tensors(_read(path)))
    if not stored:
        raise UserError(f"{path} holds no named tensors; save the network's `state_dict()`")
    network = getattr(body, "model", body)  # timm keeps some networks whole, inside a wrapper
    own = {k: t for k, t in network.state_dict().items() if not k.endswith("num_batches_tracked")}
    stored_as = {_spelling(key): key for key in stored}
    spelt = {key: _spelling(key) for key in own}
    first = next(iter(spelt.values()))
    prefixes = [key.removesuffix(first) for key in stored_as if key.endswith(f".{first}")]
    prefix = max(["", *prefixes], key=lambda p: sum(p + s in stored_as for s in spelt.values()))

    if missing := [key for key in own if prefix + spelt[key] not in stored_as]:
        raise UserError(
            f"{path} lacks {len(missing)} of the {len(own)} tensors of '{name}': expected a key "
            f"such as '{missing[0]}', and found such as '{next(iter(stored))}'"
        )
    for key, tensor in own.items():
        found = stored_as[prefix + spelt[key]]
        if stored[found].shape != tensor.shape:
            raise UserError(
                f"{path} does not fit '{name}': expected '{key}' of shape {list(tensor.shape)}, "
                f"and found '{found}' of shape {list(stored[found].shape)}"
            )
        tensor.copy_(stored[found].detach())


def _read(path: Path) -> object:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # a training script's options
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a file of plain tensors, and code in a checkpoint is never run; "
            "save the network's `state_dict()` alone"
        ) from None
    except Exception as error:  # a damaged file raises many kinds
        raise UserError(f"cannot read the weights in {path}: {error}") from None


def _tensors(value: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """A wrapper, such as `state_dict`, becomes one more prefix."""
    if isinstance(value, Tensor) and name:
        yield name, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _tensors(inner, f"{name}.{key}" if name else str(key))


def _spelling(key: str) -> str:
    """timm flattens `features.conv0` to `features_conv0`; old files have `norm.1` for `norm1`."""
    return re.sub(r"(?<=[a-z])\.(?=\d)", "", key.replace("_", "."))
