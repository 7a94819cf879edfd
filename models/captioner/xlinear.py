"""X-Linear attention and the blocks around it (Pan et al., CVPR 2020).

Shapes: B images or beams, H heads of width w, T queries, M source tokens, d = H·w.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.captioner.settings import CaptionerSettings

CELU_ALPHA = 1.3


class KeysValues(NamedTuple):
    """The part of an attention that does not depend on the query. Each is [B, H, M, w]."""

    keys: Tensor
    values: Tensor

    def followed_by(self, later: "KeysValues") -> "KeysValues":
        return KeysValues(*(torch.cat(pair, dim=2) for pair in zip(self, later, strict=True)))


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
        heads = torch.addcmul(self.shift, F.layer_norm(heads, heads.shape[-1:]), self.scale)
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
        self.joint_dropout = nn.Dropout(settings.attention_dropout)
        self.dropout = nn.Dropout(settings.dropout)

    def project(self, tokens: Tensor) -> KeysValues:
        return KeysValues(*self.source(tokens))

    def forward(self, queries: Tensor, source: KeysValues, *, causal: bool = False) -> Tensor:
        """[B, T, d] → [B, T, d]. If `causal`, the queries stand at the source's last T places."""
        q, u = self.query(queries)
        joint = self._joint(q, source.keys)
        batch, heads, _, length, sources = joint.shape
        scores = self.score.weight.expand(batch, heads, 1, -1) @ joint.flatten(3)
        scores = scores.view(batch, heads, length, sources).float() + self.score.bias
        if causal and length > 1:
            visible = joint.new_ones(length, sources).tril(sources - length)
            scores = scores.masked_fill(visible == 0, -torch.inf)
            pooled = (joint * visible).sum(-1) / visible.sum(-1)
        else:
            pooled = joint.sum(-1) / sources
        attended = self.gate(pooled.mT).sigmoid() * u * (scores.softmax(-1) @ source.values)
        return self.dropout(attended.transpose(1, 2).flatten(2))

    def _joint(self, q: Tensor, keys: Tensor) -> Tensor:
        """h as [B, H, w/2, T, M]. W (q ⊙ k) = (W ⊙ q) k, so q ⊙ k is never held for all pairs."""
        length = q.shape[2]
        scaled = self.joint.weight[:, None] * q[:, :, None]
        joint = scaled.flatten(2, 3) @ keys.mT
        bias = self.joint.bias.to(joint.dtype)[:, None].expand(-1, length).reshape(-1, 1)
        return self.joint_dropout(joint.add_(bias).relu_()).unflatten(2, (-1, length))


class Fuse(nn.Module):
    """Mixes what a query found into the tokens, then applies a feed-forward block."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        width = settings.width
        self.mix = nn.Sequential(
            nn.Linear(2 * width, width), nn.ReLU(), nn.Dropout(settings.block_dropout)
        )
        self.mix_norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.ReLU(),
            nn.Dropout(settings.dropout),
            nn.Linear(4 * width, width),
            nn.Dropout(settings.dropout),
        )
        self.feed_norm = nn.LayerNorm(width)

    def forward(self, found: Tensor, tokens: Tensor) -> Tensor:
        tokens = self.mix_norm(tokens + self.mix(torch.cat([found.expand_as(tokens), tokens], -1)))
        return self.feed_norm(tokens + self.feed(tokens))
