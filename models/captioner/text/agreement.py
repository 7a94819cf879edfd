"""Whether generated reports state the true findings, and more often than chance would."""

from collections.abc import Sequence

import numpy as np

from models.captioner.text.labeller import FINDINGS, label

STANDARD_ERRORS = 2.0


def finding_table(reports: Sequence[str]) -> np.ndarray:
    """[reports, FINDINGS]: 1 where the report states the finding."""
    labels = {report: label(report) for report in set(reports)}
    return np.array([[name in labels[report] for name in FINDINGS] for report in reports], float)


class Agreement:
    """Of two finding tables, over the findings that some true report states.

    A finding's F1 is 2·hits / (said + true). Shuffling changes only the hits, so the mean and the
    variance of the macro F1 over all shuffles have closed forms, and nothing is drawn at random.
    """

    def __init__(self, said: np.ndarray, true: np.ndarray) -> None:
        counted = np.flatnonzero(true.sum(axis=0))
        self._names = [FINDINGS[column] for column in counted]
        self._said, self._true = said[:, counted], true[:, counted]
        self._hits = (self._said * self._true).sum(axis=0)
        self._worth = 2 / (self._said.sum(axis=0) + self._true.sum(axis=0))

    def f1_by_finding(self) -> dict[str, float]:
        return dict(zip(self._names, (self._worth * self._hits).tolist(), strict=True))

    def f1(self) -> float | None:
        return float(np.mean(self._worth * self._hits)) if self._names else None

    def f1_shuffled(self) -> float | None:
        """The mean over all the ways of giving every study another study's image."""
        others = len(self._true) - 1
        if not (self._names and others):
            return None
        hits = (self._said.sum(axis=0) * self._true.sum(axis=0) - self._hits) / others
        return float(np.mean(self._worth * hits))

    def beats_chance(self) -> bool | None:
        """A permutation test of the F1. None if all studies have the same findings.

        On a few studies even perfect reports stand little above chance, so half of that will do.
        """
        perfect = self._standard_score(self._true)
        if perfect == 0:
            return None
        return self._standard_score(self._said) > min(STANDARD_ERRORS, perfect / 2)

    def _standard_score(self, said: np.ndarray) -> float:
        """Over permutations, a doubly centred a has a trace of mean 0, variance Σa² / (n − 1)."""
        worth = 2 / (said.sum(axis=0) + self._true.sum(axis=0))
        rows, columns = worth * (said - said.mean(axis=0)), self._true - self._true.mean(axis=0)
        squares = ((rows.T @ rows) * (columns.T @ columns)).sum()  # a = rows · columnsᵀ
        if squares <= 0:
            return 0.0
        return float((rows * columns).sum() / np.sqrt(squares / (len(said) - 1)))
