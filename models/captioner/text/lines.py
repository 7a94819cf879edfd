"""Tells a line break that ends a statement from one that only wraps it."""

import itertools
import re

from models.captioner.text.language import is_english

_BULLET = re.compile(r"(?:[-*–—]|\d{1,2}[.)]) |[•·▪●]|[-*](?=[^\W\d])")
_HEADING = re.compile(r"[^\W\d]\w*(?:[ /-]\w+){0,2} ?:(?!\d)")
_OPENING = re.compile(r"[A-Z][a-z]|A [a-z]|(?:NO|THERE|SMALL|MILD|MODERATE|LARGE)\b")
_UNFINISHED = re.compile(
    r"\b(?:no|not|nor|or|and|of|for|with|without|the|an|any|is|are|to|in|at|by"
    r"|acute|focal|significant|pleural|(?:cardio)?pulmonary)$|(?-i:\ba)$|[^\w)%]$",
    re.IGNORECASE,
)
_LEADS_A_LIST = re.compile(r"\b(?:no|of|for|without|following):$", re.IGNORECASE)


def join_lines(report: str) -> str:
    """On one line, with a full stop where a bullet, a heading or a capital began a new statement.

    Capitals count in English alone: German has them in mid-sentence.
    """
    lines = [" ".join(line.split()) for line in report.splitlines() if line.strip()]
    heeds_capitals = len(lines) > 1 and is_english(report)
    pieces, listing = lines[:1], False
    for before, line in itertools.pairwise(lines):
        is_item = bool(_BULLET.match(line))
        listing = is_item and (listing or bool(_LEADS_A_LIST.search(before)))
        is_new = is_item or _HEADING.match(line) or (heeds_capitals and _OPENING.match(line))
        mark = "," if listing else "."  # "No sign of:" denies each of its items
        pieces += [mark if is_new and not _UNFINISHED.search(before) else "", " ", line]
    return "".join(pieces)
