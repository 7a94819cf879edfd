import pytest
import torch

from fedsilo_core.wire import Damaged, Packet, pack, unpack


def test_tensors_of_every_kind_survive():
    weight = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    groups = {
        "model": {
            "a/b.weight": weight,
            "counter": torch.tensor(7),
            "half": torch.ones(3).bfloat16(),
        },
        "again": dict.fromkeys("xy", torch.arange(3.0)),
    }
    torch.testing.assert_close(unpack(pack(groups)), groups, rtol=0, atol=0)


def test_any_damage_to_a_stored_packet_is_noticed(tmp_path):
    packet, path = Packet.of({"text": "두\n줄"}, {"model": {"w": torch.ones(4)}}), tmp_path / "p"
    packet.save(path)
    assert Packet.load(path) == packet
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(Damaged):
                Packet.load(path)
