"""The best constant report: what a model that never looks at the image could say."""

import math
from collections import Counter
from collections.abc import Sequence

_ORDERS = (1, 2, 3, 4)
# An n-gram and the number of its occurrence in a report, so that overlap is clipped as in BLEU.
_Gram = tuple[tuple[str, ...], int]


def constant_choices(reports: Sequence[str]) -> list[int]:
    """For each of two or more tokenised reports, the index of the constant report to give it.

    That is the one with the best BLEU-4 against all the others. Its own study gets the runner-up:
    matching itself would flatter the baseline on a small set. The cost is linear in the text.
    """
    grams = {report: _grams(report.split()) for report in set(reports)}
    holders = Counter(gram for report in reports for gram in grams[report])
    all_words = sum(len(report.split()) for report in reports)
    others = len(reports) - 1

    def log_bleu(report: str) -> float:
        length = len(report.split())
        if not length:
            return -math.inf
        matches: Counter[int] = Counter()
        for gram in grams[report]:
            matches[len(gram[0])] += holders[gram] - 1
        precisions = ((matches[n] + 0.01) / (others * max(length - n + 1, 1)) for n in _ORDERS)
        brevity = min(0, 1 - (all_words - length) / (others * length))
        return brevity + sum(map(math.log, precisions)) / len(_ORDERS)

    merit = {report: log_bleu(report) for report in grams}
    best, second, *_ = sorted(range(len(reports)), key=lambda i: (-merit[reports[i]], reports[i]))
    return [second if index == best else best for index in range(len(reports))]


def _grams(words: list[str]) -> list[_Gram]:
    counts = Counter(tuple(words[i : i + n]) for n in _ORDERS for i in range(len(words) - n + 1))
    return [(gram, occurrence) for gram, count in counts.items() for occurrence in range(count)]
