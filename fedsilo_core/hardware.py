"""Which device to compute on, and in which precision."""

import ctypes
import functools
import os
import platform
from contextlib import AbstractContextManager
from typing import Literal

import torch

from fedsilo_core.errors import UserError

DeviceChoice = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "float32", "bfloat16"]
NO_GPU = (
    "a GPU was asked for, but PyTorch sees none; check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
    "or use the device 'cpu'"
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def choose_device(choice: DeviceChoice = "auto") -> torch.device:
    """Ready to compute on. Never Apple's MPS, on which our models have not been tested."""
    _keep_freed_memory()
    if choice != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if choice == "cuda":
        raise UserError(NO_GPU)
    return torch.device("cpu")


@functools.cache
def _keep_freed_memory() -> None:
    """Otherwise glibc gives each step's activations back to the system, and faults them in anew."""
    is_tuned = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():  # which has the kernels
        return False
    if platform.machine() in ("aarch64", "arm64"):  # on x86, this would count emulation too
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def autocast(device: torch.device, precision: Precision = "auto") -> AbstractContextManager[object]:
    """Wrap forward passes only: the context caches its copies of the weights."""
    enabled = has_bfloat16(device) if precision == "auto" else precision == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the device's queued work."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )
