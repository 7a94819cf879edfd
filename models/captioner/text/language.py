"""Whether reports are in English, the one language that the labeller reads."""

import re
from collections.abc import Sequence

from models.captioner.text.words import WORDS

MOST_FOREIGN_REPORTS = 0.2
LEAST_ENGLISH_WORDS = 0.25
# They tell nothing, since other languages spell them alike.
_SHARED = re.compile(
    r"pneumothorax|thorax|edema|fractures?|consolidations?|nodules?|granulomas?|pneumonia|pleural?"
    r"|normal|stable|(?:bi)?lateral|apical|basal|no|in|an|on|is|of|x+"
)
_ENGLISH = frozenset(word.lower() for word in WORDS)
_WORD = re.compile(r"[^\W\d_]{2,}")
_OTHER_SCRIPT = re.compile(r"[^\W\d_\x00-\u024f]{2}")


def is_english(report: str) -> bool:
    """By its share of common radiology words. English terms amid another script do not make it so:
    the denials are then in the other language.
    """
    words = [word for word in _WORD.findall(report.lower()) if not _SHARED.fullmatch(word)]
    known = sum(word in _ENGLISH for word in words)
    return known >= LEAST_ENGLISH_WORDS * len(words) and not _OTHER_SCRIPT.search(report)


def are_english(reports: Sequence[str]) -> bool:
    """A few may seem not to be, as a terse report of rare words does."""
    return sum(not is_english(report) for report in reports) <= MOST_FOREIGN_REPORTS * len(reports)
