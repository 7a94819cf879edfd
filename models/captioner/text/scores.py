"""Scores of generated reports, and the checks that show whether a model reads the image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from models.captioner.text.agreement import Agreement, finding_table
from models.captioner.text.constant import constant_choices
from models.captioner.text.labeller import FINDINGS, count_mentions
from models.captioner.text.language import are_english
from models.captioner.text.meteor import Captions, meteor
from models.task import Scores

_WORD = re.compile(r"\w+(?:(?:[-'/]|(?<=\d)[.,](?=\d))\w+)*")
_CONSTANT_SCORES = ("bleu1", "bleu4", "rouge_l", "cider", "finding_f1")


def score_reports(generated: Sequence[str], true: Sequence[str], *, final: bool) -> Scores:
    """Of a whole set at once, a pair an image. Only `final` scores include METEOR."""
    if len(generated) != len(true) or not true:
        raise ValueError(f"cannot score {len(generated)} reports against {len(true)}")
    generated, true = _without_bars(generated), _without_bars(true)
    said_words, true_words = _words(generated), _words(true)
    english = are_english(true)
    true_findings = finding_table(true) * english  # with no true finding, every F1 is undefined
    agreement = Agreement(finding_table(generated), true_findings)

    scores = _overlap(said_words, true_words)
    if final and (value := meteor(_captions(true_words), _captions(said_words))) is not None:
        scores["meteor"] = value
    scores["finding_f1"] = agreement.f1()
    scores["finding_f1_shuffled"] = agreement.f1_shuffled()
    scores["distinct_share"] = len(set(said_words)) / len(said_words)
    if (reads_image := agreement.beats_chance()) is None:
        reads_image = len(set(said_words)) > 1 or len(set(true_words)) == 1
    scores["ignores_image"] = float(not reads_image)

    constant: Scores = {}
    if len(true) > 1:
        choices = constant_choices(true_words)
        constant = _overlap([true_words[index] for index in choices], true_words)
        constant["finding_f1"] = Agreement(true_findings[choices], true_findings).f1()
    scores |= {f"constant_{name}": constant.get(name) for name in _CONSTANT_SCORES}
    scores |= {f"finding_f1/{name}": f1 for name, f1 in agreement.f1_by_finding().items()}
    return scores | (_word_counts(generated, true) if english else {"not_english": 1.0})


def _without_bars(reports: Sequence[str]) -> list[str]:
    return [unicodedata.normalize("NFC", report).replace("|", " ") for report in reports]


def _words(reports: Sequence[str]) -> list[str]:
    """On one line, in lower case and without punctuation, as COCO scores captions.

    pycocoevalcap's own tokenizer would write the reports to a file in its package folder.
    """
    return [" ".join(_WORD.findall(report.lower())) for report in reports]


def _captions(reports: Sequence[str]) -> Captions:
    return {index: [report] for index, report in enumerate(reports)}


def _overlap(generated: Sequence[str], true: Sequence[str]) -> Scores:
    said, wanted = _captions(generated), _captions(true)
    bleu, _ = Bleu(4).compute_score(wanted, said, verbose=0)
    scores: Scores = {f"bleu{order}": float(value) for order, value in enumerate(bleu, 1)}
    scores["rouge_l"] = float(Rouge().compute_score(wanted, said)[0])
    # CIDEr weighs a phrase by its rarity among the true reports, which takes two different ones.
    scores["cider"] = float(Cider().compute_score(wanted, said)[0]) if len(set(true)) > 1 else None
    return scores


def _word_counts(generated: Sequence[str], true: Sequence[str]) -> Scores:
    """For each finding that either side names."""
    said, wanted = (sum(map(count_mentions, reports), Counter()) for reports in (generated, true))
    scores: Scores = {}
    for name in FINDINGS:
        if said[name] or wanted[name]:
            scores[f"words_generated/{name}"] = float(said[name])
            scores[f"words_true/{name}"] = float(wanted[name])
    return scores
