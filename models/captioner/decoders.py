"""What both decoders share: the embedding of words, and how a search drives them."""

from typing import Protocol

import torch
from torch import Tensor, nn

from models.captioner.dropout import Dropout
from models.captioner.settings import CaptionerSettings


class DecoderState(Protocol):
    """A decoder's reading of B images, and of the words that it has been given so far.

    A decoder has `read(tokens [B, M, d]) -> state` and `forward(words [rows, T], state) -> logits
    [rows, T, vocabulary]`, which continues the state. Each image has rows / B consecutive rows.
    """

    def reorder(self, rows: Tensor) -> None:
        """Let row i continue the words of `rows[i]`, a row of the same image."""

    def keep(self, images: Tensor) -> None:
        """Forget all other images. A `reorder` to the rows of these must follow."""


class WordEmbedding(nn.Module):
    """LayerNorm(√d · embedding + the sine and cosine code of the position)."""

    def __init__(self, settings: CaptionerSettings, vocabulary: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, settings.width)
        # With PyTorch's unit variance, the factor √d would drown the position.
        nn.init.normal_(self.table.weight, std=settings.width**-0.5)
        self.norm = nn.LayerNorm(settings.width)
        self.dropout = Dropout(settings.word_dropout)

    def forward(self, words: Tensor, first_position: int = 0) -> Tensor:
        width = self.table.embedding_dim
        positions = first_position + torch.arange(words.shape[1], device=words.device)
        angles = positions[:, None] / 10_000 ** (
            torch.arange(0, width, 2, device=words.device) / width
        )
        code = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        return self.dropout(self.norm(width**0.5 * self.table(words) + code))
