"""DeXTr by its plain formulas, on the weights of a `Captioner`: what the tests hold the fast paths
to, and what `captioner_step.py` times them against.

Only PyTorch's and timm's stock operators are used. Shapes are those of `xlinear.py`.
"""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.captioner.contrast import ContrastiveAttention
from models.captioner.plain import PlainState
from models.captioner.xlinear import CELU_ALPHA


def stock(layers: Any, x: Tensor) -> Tensor:
    """A layer or a sequence of them, with PyTorch's own dropout."""
    for layer in layers if isinstance(layers, nn.Sequential) else [layers]:
        x = F.dropout(x, layer.p, layer.training) if isinstance(layer, nn.Dropout) else layer(x)
    return x


def project(pair: Any, tokens: Tensor) -> Tensor:
    """Two of GroupNorm(CELU(Linear x)), each token alone: [B, T, d] → [2, B, H, T, w]."""
    raised = F.celu(pair.linear(tokens), CELU_ALPHA).flatten(0, 1)
    normed = F.group_norm(raised, len(pair.scale), pair.scale.flatten(), pair.shift.flatten())
    return normed.view(*tokens.shape[:2], 2, -1, pair.scale.shape[1]).permute(2, 0, 3, 1, 4)


def x_linear(layer: Any, queries: Tensor, tokens: Tensor, *, causal: bool = False) -> Tensor:
    (q, u), (k, r) = project(layer.query, queries), project(layer.source, tokens)
    h = layer.joint(q[:, :, :, None] * k[:, :, None]).relu()
    h = F.dropout(h, layer.joint_dropout, layer.training)
    scores = layer.score(h).squeeze(-1)  # [B, H, T, M]
    if causal:
        length, sources = scores.shape[-2:]
        visible = h.new_ones(length, sources).tril(sources - length)
        scores = scores.masked_fill(visible == 0, -torch.inf)
        pooled = (h * visible[..., None]).sum(3) / visible.sum(1, keepdim=True)
    else:
        pooled = h.mean(3)
    heads = layer.gate(pooled).sigmoid() * u * (scores.softmax(-1) @ r)
    return stock(layer.dropout, heads.transpose(1, 2).flatten(2))


def fuse(block: Any, found: Tensor, tokens: Tensor) -> Tensor:
    mixed = stock(block.mix, torch.cat([found.expand_as(tokens), tokens], -1))
    tokens = block.mix_norm(tokens + mixed)
    return block.feed_norm(tokens + stock(block.feed, tokens))


def contrast(block: ContrastiveAttention, tokens: Tensor, normals: Tensor) -> Tensor:
    def attend(layer: Any, x: Tensor, y: Tensor) -> Tensor:
        return (layer.query(x) @ layer.key(y).mT / x.shape[-1] ** 0.5).softmax(-1) @ y

    v = tokens.mean(1, keepdim=True)
    z = torch.cat([v, *(attend(layer, v, normals) for layer in block.aggregates)], dim=1)
    delta = v - attend(block.common, z, z).mean(1, keepdim=True)
    return stock(block.fuse, torch.cat([tokens, delta.expand_as(tokens)], dim=-1))


class PlainCaptioner(nn.Module):
    """Shares the model's parameters. The published form only: embed, contrast, concatenate."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.decoder = model, model.decoder
        stages = model.backbone.body.feature_info.out_indices
        self.body = timm.create_model(
            model.settings.backbone, features_only=True, out_indices=stages
        )
        self.body.load_state_dict(model.backbone.body.state_dict(keep_vars=True), assign=True)

    def encode(self, pixels: Tensor) -> Tensor:
        backbone, embedding = self.model.backbone, self.model.embedding
        maps = self.body.eval()((pixels - backbone.mean) / backbone.std)[-1]
        tokens = embedding.norm(F.celu(embedding.linear(maps.flatten(2).mT), CELU_ALPHA))
        return tokens if embedding.positions is None else tokens + embedding.positions

    def memory(self, tokens: Tensor, normals: Tensor) -> Tensor:
        """[B, 1 + M, d]: the summary, then the encoder's tokens."""
        tokens = stock(self.model.dropout, tokens)
        tokens = torch.cat([tokens, contrast(self.model.contrast, tokens, normals)], dim=1)
        summaries = [tokens.mean(1, keepdim=True)]
        for layer in self.decoder.encoder.layers:
            summaries.append(x_linear(layer.attention, summaries[-1], tokens))
            tokens = fuse(layer.fuse, summaries[-1], tokens)
        return torch.cat([self.decoder.encoder.summarise(torch.cat(summaries, -1)), tokens], dim=1)

    def streams(self, ids: Tensor, memory: Tensor) -> Tensor:
        """Every layer's queries, [B, T, (layers + 1) · d]."""
        decoder, summary, memory = self.decoder, memory[:, :1], memory[:, 1:]
        words = decoder.embedding(ids)
        means = words.cumsum(1) / torch.arange(1, ids.shape[1] + 1, device=ids.device)[:, None]
        first = decoder.image_factor(summary) * decoder.words_factor(means)
        streams = [stock(decoder.dropout, first)]
        for layer in decoder.layers:
            queries = words + x_linear(layer.to_words, streams[-1], words, causal=True)
            found = x_linear(layer.to_image, layer.words_norm(queries), memory)
            streams.append(layer.image_norm(queries + found))
            if layer.fuse is not None:
                words = fuse(layer.fuse, streams[-1], words)
        return torch.cat(streams, -1)

    def forward(self, pixels: Tensor, ids: Tensor, normals: Tensor) -> Tensor:
        memory = self.memory(self.encode(pixels), normals)
        return stock(self.decoder.output, self.streams(ids, memory))

    def next_logits(self, ids: Tensor, state: PlainState) -> Tensor:
        """A decoder for `BeamSearch` with no cache: it reads the memory and all words again."""
        state.ids = ids if state.ids is None else torch.cat([state.ids, ids], dim=1)
        memory = state.memory.repeat_interleave(len(ids) // len(state.memory), dim=0)
        return stock(self.decoder.output, self.streams(state.ids, memory)[:, -1:])
