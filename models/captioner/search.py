"""Beam search over a batch of images."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models.captioner.decoders import DecoderState
from models.captioner.text.tokenizer import ReportTokenizer

LOOP_SENTENCES = 3
"""A beam that repeats this many sentences in a row is in a loop, and is stopped."""
_HASH_BASE, _HASH_MODULUS = 1_000_003, 2**41 - 21  # primes whose product fits int64


@dataclass(frozen=True)
class BeamSearch:
    tokenizer: ReportTokenizer
    beams: int
    max_tokens: int
    length_penalty: float = 0.0

    def run(
        self,
        decoder: Callable[[Tensor, Any], Tensor],
        state: DecoderState,
        images: int,
        device: torch.device,
    ) -> Tensor:
        """The best tokens [images, T], each row with its stop token if it came, then padding.

        An image leaves the batch as soon as none of its beams can beat its best finished one.
        """
        tokenizer, rows = self.tokenizer, images * self.beams
        ids = torch.full((rows, 1), tokenizer.start, device=device)
        totals = torch.full((rows,), -torch.inf, device=device)
        totals[:: self.beams] = 0  # or all beams would be the same
        lengths = torch.zeros(rows, device=device)
        ended = torch.zeros(rows, dtype=torch.bool, device=device)
        first_rows = torch.arange(0, rows, self.beams, device=device)[:, None]
        loops = _Loops(tokenizer, rows, device)
        written = torch.full((images, self.max_tokens), tokenizer.pad, device=device)
        unfinished = torch.arange(images, device=device)
        for step in range(self.max_tokens):
            scores = decoder(ids[:, -1:], state)[:, 0].float().log_softmax(-1)
            scores[:, [tokenizer.pad, tokenizer.start]] = -torch.inf
            if step == 0:
                scores[:, tokenizer.stop] = -torch.inf
            # No beam has more than `beams` successors.
            gains, tokens = scores.topk(self.beams)
            forced = ended | loops.stuck
            only = torch.where(ended, 0, scores[:, tokenizer.stop])
            gains = gains.masked_fill(forced[:, None], -torch.inf)
            gains[:, 0] = torch.where(forced, only, gains[:, 0])
            tokens = tokens.masked_fill(loops.stuck[:, None], tokenizer.stop)
            tokens = tokens.masked_fill(ended[:, None], tokenizer.pad)

            lengths = lengths + ~ended
            candidates = totals[:, None] + gains
            ranks = candidates / lengths[:, None] ** self.length_penalty
            ranks, best = ranks.view(len(unfinished), -1).topk(self.beams)
            chosen = (first_rows[: len(best)] * self.beams + best).flatten()
            parents, token = chosen // self.beams, tokens.flatten()[chosen]
            totals, lengths = candidates.flatten()[chosen], lengths[parents]
            ids = torch.cat([ids[parents], token[:, None]], dim=1)
            ended = ended[parents] | (token == tokenizer.stop)
            written[unfinished, : step + 1] = ids[:: self.beams, 1:]

            # A total can only fall, and a length can only grow to the limit.
            hopes = (totals / self.max_tokens**self.length_penalty).view_as(ranks)
            live = ~ended.view_as(ranks)
            going = (live[:, 0] | (live & (hopes > ranks[:, :1])).any(1)).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(unfinished):
                state.keep(going)
                unfinished = unfinished[going]
                ids, totals, lengths, ended, parents, token = (
                    by_row.unflatten(0, (-1, self.beams))[going].flatten(0, 1)
                    for by_row in (ids, totals, lengths, ended, parents, token)
                )
            state.reorder(parents)
            loops.advance(parents, token)
        return written[:, : ids.shape[1] - 1]


class _Loops:
    """Counts each beam's latest sentences that it had said before, by their hashes."""

    def __init__(self, tokenizer: ReportTokenizer, rows: int, device: torch.device) -> None:
        self._is_end = torch.zeros(tokenizer.size, dtype=torch.bool, device=device)
        self._is_end[list(tokenizer.sentence_ends)] = True
        self._current = self._repeats = torch.zeros(rows, dtype=torch.long, device=device)
        self._said = self._current.new_empty(rows, 0)

    @property
    def stuck(self) -> Tensor:
        return self._repeats >= LOOP_SENTENCES

    def advance(self, parents: Tensor, token: Tensor) -> None:
        said, repeats, ends = self._said[parents], self._repeats[parents], self._is_end[token]
        current = (self._current[parents] * _HASH_BASE + token + 1) % _HASH_MODULUS
        known = (said == current[:, None]).any(1)
        self._repeats = torch.where(ends, (repeats + 1) * known, repeats)
        self._said = torch.cat([said, current.where(ends, -1)[:, None]], dim=1)
        self._current = current * ~ends
