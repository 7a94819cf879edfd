import pytest
import torch

from benchmarks import captioner_formulas as plain
from fedsilo_core.hardware import autocast
from models.captioner import joint
from models.captioner.dropout import Dropout, kept
from models.captioner.settings import CaptionerSettings
from models.captioner.xlinear import XLinearAttention

WIDTH, HEADS = 24, 3


def attention_and_inputs(length, rate=0.0):
    torch.manual_seed(0)
    settings = CaptionerSettings(width=WIDTH, heads=HEADS, dropout=0.0, attention_dropout=rate)
    attention = XLinearAttention(settings)
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return attention, *(torch.randn(2, n, WIDTH, requires_grad=True) for n in (length, 5))


def with_gradients(output, attention, *inputs):
    slope = torch.linspace(-1, 1, output.numel()).view_as(output)
    return [output, *torch.autograd.grad(output, [*inputs, *attention.parameters()], slope)]


@pytest.mark.parametrize("at_once", [1, 250, 10**6])
@pytest.mark.parametrize(("causal", "length"), [(False, 3), (True, 5), (True, 2), (True, 1)])
def test_the_fast_form_equals_the_plain_formula(causal, length, at_once, monkeypatch):
    monkeypatch.setattr(joint, "CPU_ELEMENTS_AT_ONCE", at_once)
    attention, queries, tokens = parts = attention_and_inputs(length)

    fast = attention(queries, attention.project(tokens), causal=causal)
    expected = plain.x_linear(attention, queries, tokens, causal=causal)

    torch.testing.assert_close(with_gradients(fast, *parts), with_gradients(expected, *parts))


def test_it_equals_the_plain_formula_with_the_same_dropout(monkeypatch):
    attention, queries, tokens = parts = attention_and_inputs(5, rate=0.25)
    mask = (torch.rand(2, HEADS, 5, 5, 4) > 0.25).float()
    monkeypatch.setattr(joint, "kept", lambda h, rate: mask.flatten(0, 1).mT)
    monkeypatch.setattr(plain.F, "dropout", lambda x, p, training: x * mask / (1 - p) if p else x)

    fast = attention(queries, attention.project(tokens), causal=True)
    expected = plain.x_linear(attention, queries, tokens, causal=True)

    torch.testing.assert_close(with_gradients(fast, *parts), with_gradients(expected, *parts))


def test_bfloat16_stays_near_the_plain_formula():
    attention, queries, tokens = parts = attention_and_inputs(5)
    with autocast(queries.device, "bfloat16"):
        fast = attention(queries, attention.project(tokens), causal=True)
    expected = plain.x_linear(attention, queries, tokens, causal=True)

    for ours, wanted in zip(
        *(with_gradients(output, *parts) for output in (fast, expected)), strict=True
    ):
        assert (ours - wanted).norm() < 0.1 * wanted.norm() + 0.01


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5, 1.0])
def test_dropout_drops_its_share_at_every_place_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    ones = torch.ones(20_001, 4)  # a column for each quarter of a 64-bit draw
    dropped = Dropout(rate)(ones)

    assert (1 - kept(ones, rate)).mean(0).tolist() == pytest.approx([rate] * 4, abs=0.015)
    assert dropped.mean() == pytest.approx(float(rate < 1), abs=0.015)
    assert Dropout(rate)(ones[:3, :1]).shape == (3, 1)
    assert torch.equal(Dropout(rate).eval()(ones), ones)
