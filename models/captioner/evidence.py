"""A captioner's side of explanations: each sentence is a claim.

Most words of a sentence follow from the ones before, whatever the image shows. So its score sets it
against rivals: the model's own likeliest sentences that say the opposite of the same finding.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from data.reports import ReportSample
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.hardware import autocast
from models.captioner.decoders import DecoderState
from models.captioner.network import Captioner
from models.captioner.normals import NormalBank
from models.captioner.rivals import Ids, Place, Wording
from models.captioner.text.labeller import FINDINGS, count_mentions, label
from models.captioner.text.language import is_english
from models.captioner.text.sentences import split_sentences
from models.captioner.text.tokenizer import ReportTokenizer
from models.captioner.xlinear import XLinearAttention
from models.explain.changes import slopes
from models.optional import Claim, Evidence
from models.task import Prediction, device_of

_MOST_WORDINGS = 4  # on each side


@dataclass
class SentenceClaim(Claim):
    text: str
    said: bool
    topic: str
    present: bool
    place: Place
    written: Ids
    """What the report has at the place."""
    others: list[Wording]
    tokens: Tensor
    """Of the unchanged image, as is `reading`. All its claims share them."""
    reading: DecoderState
    box = None

    def score(self, reading: DecoderState) -> Tensor:
        return self._odds(reading, self.others) * (1 if self.said else -1)

    def lead(self, reading: DecoderState) -> Tensor:
        """A changed image brings wordings to the fore that were out of the question before."""
        return self._odds(reading, self.place.wordings(reading, self.written))

    def holds(self, prediction: Prediction) -> bool:
        if not self.topic:
            return self.text in split_sentences(prediction["report"])
        return (self.topic in _stated(prediction["report"])) == self.present

    def outcome(self, prediction: Prediction) -> str:
        return str(prediction["report"])

    def _odds(self, reading: DecoderState, others: Sequence[Wording]) -> Tensor:
        """Of what is written, and of wordings that agree with it, against those that do not."""
        tokenizer = self.place.tokenizer
        agreeing, rivals = [self.written], list[Ids]()
        for _, ids in others:
            agrees = self.topic and (self.topic in _stated(tokenizer.decode(ids))) == self.present
            if len(side := agreeing if agrees else rivals) < _MOST_WORDINGS:
                side.append(ids)
            elif len(agreeing) == len(rivals):
                break
        if self.topic:  # in case the model's own wordings all agree
            plain = f"There is {'no ' * self.present}{self.topic.replace('device', 'catheter')}."
            rivals.append(tuple(tokenizer.encode(plain)))
        logs = self.place.log_probabilities(reading, [*agreeing, *dict.fromkeys(rivals)])
        return logs[: len(agreeing)].logsumexp(0) - logs[len(agreeing) :].logsumexp(0)


class ReportEvidence(Evidence):
    noun = "sentence"
    blends = (0.5, 0.7, 0.9, 1.0)

    def __init__(
        self, model: Captioner, tokenizer: ReportTokenizer, resize: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._tokenizer, self._resize = model.eval(), tokenizer, resize
        self.backbone = model.backbone

    def pixels(self, image: Tensor) -> Tensor:
        return self._model.pixels([self._resize(image)])[0]

    def read(self, pixels: Tensor) -> DecoderState:
        return self._compare(self._model.encode(pixels[None]), pixels, self._model.site_bank)

    @torch.no_grad()
    def claims(self, image: Tensor, prediction: Prediction, wanted: Sequence[str]) -> list[Claim]:
        report, tokenizer = prediction["report"], self._tokenizer
        topics = [_known_finding(request) for request in wanted]
        pixels, earlier, claims = self.pixels(image), [tokenizer.start], []
        tokens = self._model.encode(pixels[None]).float()
        with self._in_float32():
            reading = self._compare(tokens, pixels, self._model.site_bank)
        for text in [*split_sentences(report), *[""] * bool(wanted)]:  # "" is the report's end
            place = Place(self._model, tokenizer, tuple(earlier))
            written = tuple(tokenizer.encode(text) or [tokenizer.stop])
            with self._in_float32():
                others = place.wordings(reading, written)
            topic = _topic(text, [tokenizer.decode(ids) for _, ids in others], report)
            present = not topic or topic in _stated(text)
            claims.append(
                SentenceClaim(text, True, topic, present, place, written, others, tokens, reading)
            )
            earlier += written
        asked = [self._asked(topic, claims) for topic in topics]
        return [*(claim for claim in claims if claim.text), *asked]

    @torch.no_grad()
    def attention(self, claim: Claim) -> Tensor:
        """The mean over layers, heads and the sentence's words, and both tokens of a place."""
        claim, model = cast(SentenceClaim, claim), self._model
        ids = torch.tensor([claim.place.earlier + claim.written[:-1]], device=device_of(model))
        weights = []

        def record(attention: Any, inputs: Any) -> None:
            if isinstance(attention, XLinearAttention):
                queries, memory = inputs
                found = attention.weigh(attention.query(queries)[0], memory.keys)[0].mean(1)
            else:  # PyTorch's decoder layer does not ask for the weights
                found = attention.forward(*inputs, need_weights=True)[1]
            weights.append(found[0, -len(claim.written) :].float())

        with self._in_float32(), contextlib.ExitStack() as hooks:
            for name, module in model.decoder.layers.named_modules():
                if name.endswith((".to_image", ".multihead_attn")):
                    hooks.enter_context(module.register_forward_pre_hook(record))
            model.decoder(ids, copy.copy(claim.reading))
        return torch.cat(weights).mean(0).view(-1, model.settings.grid, model.settings.grid).sum(0)

    @torch.enable_grad()
    def normals(self, pixels: Tensor, claim: Claim) -> Tensor | None:
        """By the length of the score's gradient, which suits every way of comparing."""
        if self._model.site_bank is None:
            return None
        bank = copy.copy(self._model.site_bank)
        bank.descriptions = bank.descriptions.clone().requires_grad_()
        reading = self._compare(cast(SentenceClaim, claim).tokens, pixels, bank)
        lengths = slopes(claim.score(reading), [bank.descriptions])[0].flatten(1).norm(dim=1)
        return lengths / lengths.sum().clamp(min=1e-30)

    def findings(self, sample: ReportSample) -> Iterable[str]:
        return _stated(sample.report) if is_english(sample.report) else ()

    def _compare(self, tokens: Tensor, pixels: Tensor, bank: NormalBank | None) -> DecoderState:
        return self._model.read(tokens, bank.match([pixels.detach().cpu()]) if bank else None)

    def _in_float32(self) -> contextlib.AbstractContextManager[object]:
        """As the report was written. A CPU also compiles bfloat16 anew for each size of batch."""
        return autocast(device_of(self._model), "float32")

    def _asked(self, topic: str, claims: Sequence[SentenceClaim]) -> SentenceClaim:
        """At the place where the model comes closest to stating it, or else at the end."""

        def closeness(claim: SentenceClaim) -> float:
            decode = self._tokenizer.decode
            stating = (log for log, ids in claim.others if topic in _stated(decode(ids)))
            return next(stating, -math.inf)

        nearest = max(reversed(claims), key=closeness)
        return replace(nearest, text=topic.capitalize(), said=False, topic=topic, present=False)


def _topic(sentence: str, alternatives: Sequence[str], report: str) -> str:
    """A finding that it states, or else one that it denies, if need be in other words."""
    if not is_english(report):
        return ""
    if stated := _stated(sentence):
        return min(stated)
    # Alternatives may skip ahead to a finding that has a sentence of its own.
    elsewhere = count_mentions(report)
    implied = (name for text in alternatives for name in count_mentions(text))
    named = chain(count_mentions(sentence), (name for name in implied if name not in elsewhere))
    reported = _stated(report)
    return next((name for name in map(_in_words, named) if name not in reported), "")


def _known_finding(request: str) -> str:
    known = [_in_words(name) for name in FINDINGS]
    if (topic := _in_words(request.strip().casefold())) not in known:
        raise UserError(unknown_name("finding", request, known))
    return topic


def _stated(text: str) -> set[str]:
    return {_in_words(name) for name in label(text)}


def _in_words(finding: str) -> str:
    return finding.replace("_", " ")
