"""The X-Linear Transformer (Pan et al., CVPR 2020): image tokens and words → next words."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor, nn

from models.captioner.decoders import WordEmbedding
from models.captioner.dropout import Dropout
from models.captioner.settings import CaptionerSettings
from models.captioner.xlinear import CELU_ALPHA, Fuse, KeysValues, XLinearAttention


@dataclass
class XState:
    """The beams of an image share `summary` and `memory`; the rest has a row for each beam."""

    summary: Tensor  # [B, 1, d]
    memory: list[KeysValues]  # for each layer
    past: list[KeysValues] = field(default_factory=list)
    word_sum: Tensor | None = None  # [rows, 1, d]
    length: int = 0

    def reorder(self, rows: Tensor) -> None:
        self.past = [layer.of(rows) for layer in self.past]
        if self.word_sum is not None:
            self.word_sum = self.word_sum[rows]

    def keep(self, images: Tensor) -> None:
        self.summary = self.summary[images]
        self.memory = [layer.of(images) for layer in self.memory]


class EncoderLayer(nn.Module):
    """Its one query is the image's summary, so the cost is linear in the tokens."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        self.attention = XLinearAttention(settings)
        self.fuse = Fuse(settings)

    def forward(self, summary: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        summary = self.attention(summary, self.attention.project(tokens))
        return summary, self.fuse(summary, tokens)


class Encoder(nn.Module):
    """Tokens [B, M, d] → a summary [B, 1, d] and the memory [B, M, d]."""

    def __init__(self, settings: CaptionerSettings) -> None:
        super().__init__()
        width = settings.width
        self.layers = nn.ModuleList(EncoderLayer(settings) for _ in range(settings.layers))
        self.summarise = nn.Sequential(
            nn.Linear((settings.layers + 1) * width, width), nn.LayerNorm(width)
        )

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        summaries = [tokens.mean(1, keepdim=True)]
        for layer in self.layers:
            summary, tokens = layer(summaries[-1], tokens)
            summaries.append(summary)
        return self.summarise(torch.cat(summaries, -1)), tokens


class DecoderLayer(nn.Module):
    """A stream of queries attends to the stream of words, then to the image."""

    def __init__(self, settings: CaptionerSettings, *, last: bool) -> None:
        super().__init__()
        self.to_words = XLinearAttention(settings)
        self.to_image = XLinearAttention(settings)
        self.words_norm = nn.LayerNorm(settings.width)
        self.image_norm = nn.LayerNorm(settings.width)
        self.fuse = None if last else Fuse(settings)

    def forward(
        self, queries: Tensor, words: Tensor, past: KeysValues | None, memory: KeysValues
    ) -> tuple[Tensor, Tensor, KeysValues]:
        seen = self.to_words.project(words)
        if past is not None:
            seen = past.followed_by(seen)
        queries = words + self.to_words(queries, seen, causal=True)
        found = self.to_image(_by_image(self.words_norm(queries), len(memory.keys)), memory)
        queries = self.image_norm(queries + found.reshape_as(queries))
        return queries, words if self.fuse is None else self.fuse(queries, words), seen


class XTransformer(nn.Module):
    """See `DecoderState` for its use."""

    def __init__(self, settings: CaptionerSettings, vocabulary: int) -> None:
        super().__init__()
        width, depth = settings.width, settings.layers
        self.encoder = Encoder(settings)
        self.embedding = WordEmbedding(settings, vocabulary)
        self.image_factor, self.words_factor = (
            nn.Sequential(nn.Linear(width, width), nn.CELU(CELU_ALPHA), nn.LayerNorm(width))
            for _ in range(2)
        )
        self.dropout = Dropout(settings.dropout)
        self.layers = nn.ModuleList(
            DecoderLayer(settings, last=index == depth - 1) for index in range(depth)
        )
        self.output = nn.Sequential(
            nn.Linear((depth + 1) * width, 2 * width),
            nn.GLU(),
            nn.LayerNorm(width),
            Dropout(settings.dropout),
            nn.Linear(width, vocabulary),
        )

    def read(self, tokens: Tensor) -> XState:
        return self.start(*self.encoder(tokens))

    def start(self, summary: Tensor, memory: Tensor) -> XState:
        """The state before the first word, from the encoder's output."""
        layers = cast(Iterable[DecoderLayer], self.layers)
        projected = [layer.to_image.project(memory) for layer in layers]
        return XState(self.image_factor(summary), projected)

    def forward(self, ids: Tensor, state: XState) -> Tensor:
        words = self.embedding(ids, state.length)
        sums = words.cumsum(1) if state.word_sum is None else words.cumsum(1) + state.word_sum
        counts = state.length + 1 + torch.arange(ids.shape[1], device=ids.device)
        said = _by_image(self.words_factor(sums / counts[:, None]), len(state.summary))
        streams = [self.dropout(state.summary * said).reshape_as(words)]
        past = []
        for index, layer in enumerate(self.layers):
            earlier = state.past[index] if state.past else None
            queries, words, seen = layer(streams[-1], words, earlier, state.memory[index])
            streams.append(queries)
            past.append(seen)
        state.past, state.word_sum, state.length = past, sums[:, -1:], state.length + ids.shape[1]
        return self.output(torch.cat(streams, -1))


def _by_image(rows: Tensor, images: int) -> Tensor:
    """[images · beams, T, d] → [images, beams · T, d], so that no memory is copied for a beam."""
    return rows.reshape(images, -1, rows.shape[-1])
