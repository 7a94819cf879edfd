import torch

from benchmarks import captioner_formulas as plain
from models.captioner.contrast import BilinearAttention, ContrastiveAttention
from models.captioner.settings import CaptionerSettings


def test_contrastive_attention_follows_its_formula():
    torch.manual_seed(0)
    contrast = ContrastiveAttention(CaptionerSettings(), 16).eval()
    tokens, normals = torch.randn(2, 9, 16), torch.randn(2, 5, 16)

    assert len(contrast.aggregates) == 6
    torch.testing.assert_close(contrast(tokens, normals), plain.contrast(contrast, tokens, normals))


def test_bilinear_pooling_follows_its_formula():
    torch.manual_seed(0)
    layer = BilinearAttention(8)
    x, y = torch.randn(1, 8), torch.randn(4, 8)
    (x1, x3), (y2, y4) = layer.query(x).split(8, 1), layer.key(y).split(8, 1)
    h = layer.joint(x1.sigmoid() * y2.sigmoid()).relu()
    mixed = (layer.score(h).softmax(0) * x3.relu() * y4.relu()).sum(0)

    torch.testing.assert_close(
        layer(x[None], y[None])[0, 0], layer.gate(h.mean(0)).sigmoid() * mixed
    )
