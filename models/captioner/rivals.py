"""The sentences that a model could have written in place of one that it did."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from models.captioner.decoders import DecoderState
from models.captioner.network import Captioner
from models.captioner.text.tokenizer import ReportTokenizer
from models.task import device_of

Ids = tuple[int, ...]
_FORKS = 3
_BRANCHES = 6
_MOST_ROWS = 64
_MOST_EXTRA_TOKENS = 12


class Wording(NamedTuple):
    log_probability: float
    ids: Ids


class Place:
    """Where in a report a sentence stands: after the tokens `earlier`, the start token first."""

    def __init__(self, model: Captioner, tokenizer: ReportTokenizer, earlier: Ids) -> None:
        self.model, self.tokenizer, self.earlier = model, tokenizer, earlier

    def log_probabilities(self, state: DecoderState, sentences: Sequence[Ids]) -> Tensor:
        """Of each sentence here, with the gradient. `state` is an image's, before any word."""
        length, pad = max(map(len, sentences)), self.tokenizer.pad
        rows = [(self.earlier[-1], *ids, *[pad] * (length - len(ids))) for ids in sentences]
        ids = self._ids(rows)
        state = self._after_earlier(state, len(rows))
        logs = self.model.decoder(ids[:, :-1], state).float().log_softmax(-1)
        return logs.gather(-1, ids[:, 1:, None])[..., 0].masked_fill(ids[:, 1:] == pad, 0).sum(1)

    @torch.no_grad()
    def wordings(self, state: DecoderState, sentence: Ids) -> list[Wording]:
        """Alternatives to `sentence`, the likeliest first.

        At every word, it and the likeliest other beginnings branch off into the next-best words.
        A branch then goes on greedily, so an unlikely turn still gets a well-formed end.
        """
        tokenizer = self.tokenizer
        ends = {*tokenizer.sentence_ends, tokenizer.stop}
        state = self._after_earlier(state, 1)
        found, growing = [], [Wording(0, ())]
        for length in range(1, len(sentence) + _MOST_EXTRA_TOKENS):
            last = self._ids([(wording.ids or self.earlier)[-1:] for wording in growing])
            logs = self.model.decoder(last, state)[:, 0].float().log_softmax(-1).cpu()
            logs[:, [tokenizer.pad, tokenizer.start]] = -torch.inf
            grown = []
            for row, best in enumerate(logs.topk(_BRANCHES).indices.tolist()):
                total, ids = growing[row]
                own = sentence[length - 1 : length] if ids == sentence[: length - 1] else ()
                forks = length <= len(sentence) and (own or row < _FORKS)
                for token in {*own, *(best if forks else best[:1])}:
                    grown.append((Wording(total + logs[row, token].item(), (*ids, token)), row))
            found += [w for w, _ in grown if w.ids[-1] in ends and w.ids != sentence]
            grown = [(w, row) for w, row in grown if w.ids[-1] not in ends]
            grown.sort(key=lambda pair: (pair[0].ids == sentence[:length], pair[0]), reverse=True)
            if not (growing := [wording for wording, _ in grown[:_MOST_ROWS]]):
                break
            state.reorder(self._ids([row for _, row in grown[:_MOST_ROWS]]))
        return sorted(found + growing, reverse=True)

    def _after_earlier(self, state: DecoderState, rows: int) -> DecoderState:
        """Read once for all rows. The last token is left, to be followed by each row's own."""
        state = copy.copy(state)  # every sentence starts from the same one
        if len(self.earlier) > 1:
            self.model.decoder(self._ids([self.earlier[:-1]]), state)
            state.reorder(self._ids([0] * rows))
        return state

    def _ids(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=device_of(self.model))
