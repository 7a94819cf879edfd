"""X-Linear attention and the blocks around it (Pan et al., CVPR 2020).

Shapes: B images or beams, H heads of width w, T queries, M source tokens, d = H·w.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.captioner.dropout import Dropout
from models.captioner.joint import joint_sums
from models.captioner.settings import CaptionerSettings

CELU_ALPHA = 1.3


class KeysValues(NamedTuple):
    """The part of an attention that does not depend on the query. Each is [B, H, M, w]."""

    keys: Tensor
    values: Tensor

    def followed_by(self, later: "KeysValues") -> "KeysValues":
        return KeysValues(*(torch.cat(pair, dim=2) for pair in zip(self, later, strict=True)))

    def of(self, rows: Tensor) -> "KeysValues":
        return KeysValues(*(part.index_select(0, rows) for part in self))


class PairProjection(nn.Module):
    """Two of φ(x) = GroupNorm(CELU(Linear x)) in one product: [B, T, d] → 2 × [B, H, T, w].

    Each head of each token is normalised alone, so that no word sees a later one.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, 2 * width)
        self.scale = nn.Parameter(torch.ones(2 * heads, width // heads))
        self.shift = nn.Parameter(torch.zeros(2 * heads, width // heads))

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        heads = F.celu(self.linear(tokens), CELU_ALPHA).unflatten(-1, self.scale.shape)
        heads = F.layer_norm(heads, heads.shape[-1:])
        heads = torch.addcmul(self.shift.to(heads.dtype), heads, self.scale.to(heads.dtype))
        return heads.transpose(1, 2).chunk(2, dim=1)


class XLinearAttention(nn.Module):
    """With h_j = ReLU(W (q ⊙ k_j)), a head gives β(mean_j h_j) ⊙ u ⊙ Σ_j softmax(s·h_j) r_j."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        head = settings.width // settings.heads
        self.query = PairProjection(settings.width, settings.heads)
        self.source = PairProjection(settings.width, settings.heads)
        self.joint = nn.Linear(head, head // 2)
        self.score = nn.Linear(head // 2, 1)
        self.gate = nn.Linear(head // 2, head)
        self.joint_dropout = settings.attention_dropout
        self.dropout = Dropout(settings.dropout)

    def project(self, tokens: Tensor) -> KeysValues:
        # Or every product with them, at every step of a search, would copy them first.
        return KeysValues(*(part.contiguous() for part in self.source(tokens)))

    def forward(self, queries: Tensor, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[B, T, d] → [B, T, d]. If `causal`, the queries stand at the source's last T places."""
        q, u = self.query(queries)
        weights, pooled = self.weigh(q, source.keys, causal=causal)
        attended = self.gate(pooled).sigmoid() * u * (weights @ source.values)
        return self.dropout(attended.transpose(1, 2).flatten(2))

    def weigh(self, q: Tensor, keys: Tensor, *, causal: bool = False) -> tuple[Tensor, Tensor]:
        """The attention [B, H, T, M], and the mean of h over the visible tokens [B, H, T, w/2]."""
        length, sources = q.shape[2], keys.shape[2]
        visible = None
        if causal and length > 1:
            visible = q.new_ones(length, sources, dtype=torch.bool).tril(sources - length)
        rate = self.joint_dropout if self.training else 0.0
        scores, sums = joint_sums(
            q.flatten(0, 1), keys.flatten(0, 1), self.joint, self.score.weight[0], visible, rate
        )
        scores = scores + self.score.bias
        if visible is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        pooled = sums / (sources if visible is None else visible.sum(1, keepdim=True))
        return scores.softmax(-1).unflatten(0, q.shape[:2]), pooled.unflatten(0, q.shape[:2])


class Fuse(nn.Module):
    """Mixes what a query found into the tokens, then applies a feed-forward block."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        width = settings.width
        self.mix = nn.Sequential(
            nn.Linear(2 * width, width), nn.ReLU(), Dropout(settings.block_dropout)
        )
        self.mix_norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.ReLU(),
            Dropout(settings.dropout),
            nn.Linear(4 * width, width),
            Dropout(settings.dropout),
        )
        self.feed_norm = nn.LayerNorm(width)

    def forward(self, found: Tensor, tokens: Tensor) -> Tensor:
        tokens = self.mix_norm(tokens + self.mix(torch.cat([found.expand_as(tokens), tokens], -1)))
        return self.feed_norm(tokens + self.feed(tokens))
