"""Fixed point, masks and compression, on made-up updates."""

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from client_app import fixed_point
from client_app.compression import compress, compressed_like, decompress
from client_app.masks import add_masks
from client_app.messages import Fault, SiteFault
from server_app.checks import check_tensors

SHARES = {"a": 0.5, "b": 0.3, "c": 0.2}


def made_up(seed):
    torch.manual_seed(seed)
    model = {
        "conv.weight": torch.randn(300, 40, 3, 3),
        "norm.running_var": torch.tensor([0.0, 1e-20, 3.0, 5e4]) * (1 + torch.rand(4)),
        "norm.num_batches_tracked": torch.tensor(7 + bool(seed)),
        "empty": torch.zeros(0, 3),
    }
    return {"model": model, "gradient": {"conv.weight": torch.randn(5, 5) * 1e-7}}


def masked(updates, start, cohorts=None):
    secrets = {site: X25519PrivateKey.generate() for site in updates}
    public = {site: key.public_key().public_bytes_raw().hex() for site, key in secrets.items()}
    sent = {}
    for site, update in updates.items():
        sent[site] = fixed_point.to_integers(fixed_point.flat_changes(update, start), SHARES[site])
        add_masks(sent[site], site, secrets[site], public, (cohorts or {}).get(site, b"all"))
    return sent


def total(sent):
    return {name: sum(vectors[name] for vectors in sent) for name in ("narrow", "wide")}


def test_the_masked_sum_is_the_weighted_mean_whatever_a_tensors_scale():
    start, updates = made_up(0)["model"], {site: made_up(n + 1) for n, site in enumerate(SHARES)}
    summed = total(masked(updates, start).values())
    assert fixed_point.masks_cancelled(summed)
    mean = fixed_point.from_integers(summed, updates["a"], start, sites=3)
    check_tensors(mean, updates["a"], {})
    for group, tolerance in {"model": 1e-6, "gradient": 1e-10}.items():
        for key, tensor in mean[group].items():
            exact = sum(SHARES[site] * updates[site][group][key].double() for site in SHARES)
            torch.testing.assert_close(tensor.double(), exact, atol=tolerance, rtol=1e-7)
    assert mean["model"]["norm.running_var"].min() == 0


def test_less_than_the_whole_sum_is_uniform_noise():
    start = made_up(0)["model"]
    sent = masked(dict.fromkeys(SHARES, made_up(0)), start)  # every change is zero
    for part in (["a"], ["a", "b"]):
        summed = total([sent[site] for site in part])
        assert not fixed_point.masks_cancelled(summed)
        counts = summed["narrow"].view(torch.uint8).bincount().double()
        assert len(counts) == 256
        assert (counts / counts.mean() - 1).abs().max() < 0.2
        assert summed["narrow"].unique().numel() > 0.999 * summed["narrow"].numel()


def test_masks_do_not_cancel_among_sites_that_were_shown_different_cohorts():
    updates = {site: made_up(1) for site in SHARES}
    sent = masked(updates, made_up(0)["model"], cohorts={"c": b"another"})
    assert not fixed_point.masks_cancelled(total(sent.values()))


@pytest.mark.parametrize(("key", "value"), [("conv.weight", -300.0), ("norm.running_var", 1e9)])
def test_overflow_is_an_error_that_names_the_tensor(key, value):
    update = made_up(1)
    update["model"][key].view(-1)[2] = value
    with pytest.raises(SiteFault, match=key) as caught:
        fixed_point.flat_changes(update, made_up(0)["model"])
    assert caught.value.fault is Fault.OVERFLOW


@pytest.mark.parametrize("bits", [16, 8])
def test_error_feedback_keeps_the_rounding_from_adding_up(bits):
    start, update = made_up(0)["model"], made_up(1)
    update["model"]["conv.weight"][0] = start["conv.weight"][0]  # a row that did not move
    change = update["model"]["conv.weight"] - start["conv.weight"]
    step, lost, received = change.abs().max() / (2 ** (bits - 1) - 1), {}, 0
    for _ in range(20):
        sent, lost = compress(update, start, lost, bits)
        check_tensors(sent, compressed_like(update, bits), {})
        whole = decompress(sent, update, start)
        received += whole["model"]["conv.weight"] - start["conv.weight"]
    assert sent["model"]["conv.weight"].itemsize == bits // 8
    assert torch.equal(whole["model"]["norm.running_var"], update["model"]["norm.running_var"])
    assert (received - 20 * change).abs().max() < step  # without feedback, up to 10 steps
