import pytest
import torch
from torch.nn import functional as F

from models.captioner.settings import CaptionerSettings
from models.captioner.xlinear import XLinearAttention

WIDTH, HEADS = 24, 3


def project(pair, token):
    """Both projections of one token, each [heads, head width], with PyTorch's GroupNorm."""
    raised = F.celu(pair.linear(token), 1.3)[None]
    normed = F.group_norm(raised, 2 * HEADS, pair.scale.flatten(), pair.shift.flatten())
    return normed.view(2, HEADS, -1)


def by_the_formula(attention, query, tokens):
    q, u = project(attention.query, query)
    k, r = torch.stack([project(attention.source, token) for token in tokens], dim=1)
    h = attention.joint(q * k).relu()
    return (
        attention.gate(h.mean(0)).sigmoid() * u * (attention.score(h).softmax(0) * r).sum(0)
    ).flatten()


@pytest.mark.parametrize(("causal", "length"), [(False, 3), (True, 5), (True, 2), (True, 1)])
def test_the_fast_form_equals_the_plain_formula(causal, length):
    torch.manual_seed(0)
    attention = XLinearAttention(CaptionerSettings(width=WIDTH, heads=HEADS)).eval()
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    queries, tokens = torch.randn(length, WIDTH), torch.randn(5, WIDTH)

    fast = attention(queries[None], attention.project(tokens[None]), causal=causal)[0]
    visible = [tokens[: 5 - length + t + 1] if causal else tokens for t in range(length)]
    plain = torch.stack(
        [by_the_formula(attention, *pair) for pair in zip(queries, visible, strict=True)]
    )

    torch.testing.assert_close(fast, plain)
    gradients = [torch.autograd.grad(x.sum(), attention.joint.weight) for x in (fast, plain)]
    torch.testing.assert_close(*gradients)
