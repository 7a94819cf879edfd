"""A site's round of training, and distillation from other models."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from fedsilo_core.hardware import to_device
from models.captioner.network import Captioner, inference, pooled
from models.captioner.normals import NormalBank
from models.captioner.pictures import augment
from models.captioner.search import BeamSearch
from models.captioner.settings import CaptionerTraining
from models.captioner.text.labeller import FINDINGS, label
from models.captioner.text.tokenizer import ReportTokenizer
from models.task import Batch, Forward, Instances, Learner


class CaptionerLearner(Learner):
    """Teacher forcing. `bank` is None at a site that has no normal images."""

    def __init__(
        self,
        model: Captioner,
        tokenizer: ReportTokenizer,
        training: CaptionerTraining,
        bank: NormalBank | None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.training = training
        self.bank = bank
        self._bank_age = 0
        self._label = functools.cache(label)

    def forward(self, batch: Batch, step: int) -> Forward:
        model = self.model
        self._keep_bank_fresh()
        tokens = model.encode(augment(model.pixels(batch.images), self.training.augment))
        reports = [sample.report for sample in batch.samples]
        ids = self._ids(reports)
        state = model.read(tokens, self._normals(batch.images))
        logits = model.decoder(to_device(ids[:, :-1], tokens.device), state)
        losses = {"report": self._report_loss(logits, ids[:, 1:])}
        if model.findings is not None:
            losses["findings"] = self._finding_loss(model.findings(tokens), reports)
        features = pooled(tokens)
        abnormal = torch.tensor([int(not sample.normal) for sample in batch.samples])
        instances = Instances(features, to_device(abnormal, tokens.device), classes=2)
        return Forward(losses, features, instances)

    def after_step(self, step: int) -> None:
        self._bank_age += 1

    def _report_loss(self, logits: Tensor, following: Tensor) -> Tensor:
        """`following` [B, T] is on the CPU."""
        size = self.tokenizer.size
        losses = F.cross_entropy(
            logits.flatten(0, 1).float(),
            to_device(following.flatten(), logits.device),
            reduction="none",
            # PyTorch gives the true token a part of the smoothing, and the paper does not.
            label_smoothing=min(self.training.label_smoothing * size / (size - 1), 1),
        )
        weights = (following != self.tokenizer.pad).float()
        if self.training.finding_weight != 1:
            weights *= torch.tensor([self._emphasis(row) for row in following.tolist()])
        return (losses * to_device(weights.flatten() / weights.sum(), logits.device)).sum()

    def _emphasis(self, ids: list[int]) -> list[float]:
        """A weight for each token. Findings are worded in many ways and their absence in few, so
        without one the likeliest report is a normal one, even where a finding is all but sure.
        """
        weights: list[float] = []
        for end, token in enumerate(ids, 1):
            if token in self.tokenizer.sentence_ends or end == len(ids):
                sentence = ids[len(weights) : end]
                states = self._label(self.tokenizer.decode(sentence))
                weights += [self.training.finding_weight if states else 1.0] * len(sentence)
        return weights

    def _finding_loss(self, logits: Tensor, reports: Sequence[str]) -> Tensor:
        stated = torch.tensor([[name in self._label(r) for name in FINDINGS] for r in reports])
        loss = F.binary_cross_entropy_with_logits(logits, to_device(stated.float(), logits.device))
        return self.model.settings.finding_loss * loss

    def _keep_bank_fresh(self) -> None:
        if self.bank and self._bank_age >= self.training.bank_refresh:
            self.bank.refresh()
            self._bank_age = 0

    def _ids(self, reports: Sequence[str]) -> Tensor:
        """[B, 1 + T]. A report that is cut gets no stop token, as it does not end there."""
        tokenizer, limit = self.tokenizer, 1 + self.model.settings.max_tokens
        rows = [[tokenizer.start, *tokenizer.encode(r), tokenizer.stop][:limit] for r in reports]
        return pad_sequence([torch.tensor(row) for row in rows], True, tokenizer.pad)

    def _normals(self, images: Sequence[Tensor]) -> Tensor | None:
        if self.bank is None or self.model.contrast is None:
            return None
        real = self.bank.draw(images)
        dropped = torch.rand(len(images), 1, 1) < self.training.stand_in_share
        return torch.where(to_device(dropped, real.device), self.model.contrast.stand_in, real)


def distillation_loss(
    student: Captioner, teachers: Sequence[Captioner], images: list[Tensor], search: BeamSearch
) -> Tensor:
    """KL from the teachers' mean next-token distribution, along the student's own reports."""
    pixels = student.pixels(images)
    with inference(student):
        state = student.read(student.encode(pixels))
        written = search.run(student.decoder, state, len(images), pixels.device)
    ids = F.pad(written[:, :-1], (1, 0), value=search.tokenizer.start)
    wanted = pixels.new_zeros(())
    for teacher in teachers:
        with inference(teacher):
            wanted = wanted + teacher(pixels, ids).float().softmax(-1) / len(teachers)
    divergence = F.kl_div(student(pixels, ids).float().log_softmax(-1), wanted, reduction="none")
    counted = written != search.tokenizer.pad
    return (divergence.sum(-1) * counted).sum() / counted.sum()
