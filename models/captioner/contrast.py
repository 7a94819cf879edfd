"""How an image's tokens [B, L, d] are compared with normal images, giving new tokens [B, L, d].

Each way has `describe`, which makes what it needs of normal images' tokens, [n, L, d] → [n, R, d],
and a learned `stand_in` for the descriptions, so that a shared model holds nothing of a patient.
"""

import torch
from torch import Tensor, nn

from models.captioner.dropout import Dropout
from models.captioner.settings import CaptionerSettings

AGGREGATES = 6


class DotAttention(nn.Module):
    """softmax(q(X) k(Y)ᵀ / √d) Y, averaged over the rows of X: [B, 1, d]. No value projection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        scores = self.query(x) @ self.key(y).mT * x.shape[-1] ** -0.5
        return scores.float().softmax(-1).mean(1, keepdim=True) @ y


class BilinearAttention(nn.Module):
    """Bilinear pooling of Y, [B, 1, d]. X has one row, or one for each row of Y."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, 2 * width)
        self.key = nn.Linear(width, 2 * width)
        self.joint = nn.Linear(width, width // 2)
        self.score = nn.Linear(width // 2, 1)
        self.gate = nn.Linear(width // 2, width)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        (query, query_value), (key, value) = self.query(x).chunk(2, -1), self.key(y).chunk(2, -1)
        joint = self.joint(query.sigmoid() * key.sigmoid()).relu()
        pooled = self.score(joint).float().softmax(1).mT @ (query_value.relu() * value.relu())
        return self.gate(joint.mean(1, keepdim=True)).sigmoid() * pooled


class ContrastiveAttention(nn.Module):
    """Gives each token what sets its image apart from the nearest normal ones (Liu et al., 2021).

    With v the mean token and P the normal images' mean tokens: P′ = six attentions of v to P,
    δ = v − the mean self-attention of [v; P′], and F′ = LayerNorm(ReLU(Linear [F; δ])).
    """

    def __init__(self, settings: CaptionerSettings, width: int) -> None:
        super().__init__()
        attention = BilinearAttention if settings.difference == "bilinear" else DotAttention
        self.stand_in = nn.Parameter(0.5 * torch.randn(settings.draws, width))
        self.aggregates = nn.ModuleList(attention(width) for _ in range(AGGREGATES))
        self.common = attention(width)
        self.fuse = nn.Sequential(
            nn.Linear(2 * width, width),
            nn.ReLU(),
            nn.LayerNorm(width) if settings.order == "embed-first" else nn.Identity(),
            Dropout(settings.block_dropout),
        )

    def describe(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1, keepdim=True)

    def forward(self, tokens: Tensor, normals: Tensor) -> Tensor:
        image = self.describe(tokens)
        rows = torch.cat([image, *(attend(image, normals) for attend in self.aggregates)], dim=1)
        difference = image - self.common(rows, rows)
        return self.fuse(torch.cat([tokens, difference.expand_as(tokens)], dim=-1))


class Product(nn.Module):
    """F′ = F ⊙ the tokens of one normal image, place by place."""

    def __init__(self, settings: CaptionerSettings, width: int) -> None:
        super().__init__()
        self.stand_in = nn.Parameter(torch.ones(settings.grid**2, width))

    def describe(self, tokens: Tensor) -> Tensor:
        return tokens

    def forward(self, tokens: Tensor, normals: Tensor) -> Tensor:
        return tokens * normals
