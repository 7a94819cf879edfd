import platform

import pytest
import torch

from fedsilo_core.hardware import autocast, choose_device, has_bfloat16

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("processor", "features", "expected"),
    [
        ("x86_64", {"kernels", "mkldnn"}, False),  # AVX-512 alone emulates it
        ("x86_64", {"kernels", "mkldnn", "avx512_bf16"}, True),
        ("x86_64", {"kernels", "mkldnn", "amx_tile"}, True),
        ("aarch64", {"kernels"}, False),
        ("aarch64", {"kernels", "mkldnn"}, True),
        ("arm64", {"mkldnn"}, False),
    ],
)
def test_a_cpu_uses_bfloat16_only_in_hardware(monkeypatch, processor, features, expected):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: "kernels" in features)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: "mkldnn" in features)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: "avx512_bf16" in features)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: "amx_tile" in features)
    assert has_bfloat16(CPU) == expected
    with autocast(CPU):
        assert torch.is_autocast_enabled("cpu") == expected


@pytest.mark.parametrize(("major", "expected"), [(7, False), (8, True)], ids=["Turing", "Ampere"])
def test_a_gpu_uses_bfloat16_from_ampere_on(monkeypatch, major, expected):
    properties = type("Properties", (), {"major": major})
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert has_bfloat16(torch.device("cuda")) == expected


def test_mps_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device() == CPU
