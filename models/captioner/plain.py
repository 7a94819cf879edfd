"""The baseline decoder: PyTorch's own Transformer decoder over the image tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.captioner.decoders import WordEmbedding
from models.captioner.settings import CaptionerSettings


@dataclass
class PlainState:
    """PyTorch's layers take no cached keys, so each call reads all the words again."""

    memory: Tensor  # [B, M, d]
    ids: Tensor | None = None  # [rows, words so far]

    def reorder(self, rows: Tensor) -> None:
        if self.ids is not None:
            self.ids = self.ids[rows]

    def keep(self, images: Tensor) -> None:
        self.memory = self.memory[images]


class PlainTransformer(nn.Module):
    """See `DecoderState` for its use."""

    def __init__(self, settings: CaptionerSettings, vocabulary: int) -> None:
        super().__init__()
        width = settings.width
        self.embedding = WordEmbedding(settings, vocabulary)
        # nn.TransformerDecoder would start every layer from the same weights.
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                width, settings.heads, 4 * width, settings.word_dropout, batch_first=True
            )
            for _ in range(settings.layers)
        )
        self.output = nn.Linear(width, vocabulary)

    def read(self, tokens: Tensor) -> PlainState:
        return PlainState(tokens)

    def forward(self, ids: Tensor, state: PlainState) -> Tensor:
        state.ids = ids if state.ids is None else torch.cat([state.ids, ids], dim=1)
        words = self.embedding(state.ids)
        memory = state.memory.repeat_interleave(len(ids) // len(state.memory), dim=0)
        mask = nn.Transformer.generate_square_subsequent_mask(words.shape[1], ids.device)
        for layer in self.layers:
            words = layer(words, memory, tgt_mask=mask, tgt_is_causal=True)
        return self.output(words[:, -ids.shape[1] :])
