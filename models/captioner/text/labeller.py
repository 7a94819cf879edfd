"""Names the findings of an English chest report by rules, minding negation.

A hedged finding ("possible effusion") counts as present. It misreads other languages, which share
the findings' names but not the denials: ask `language.py` first.
"""

import re
from collections import Counter
from collections.abc import Iterator

from models.captioner.text import phrases
from models.captioner.text.sentences import split_sentences

FINDINGS: tuple[str, ...] = tuple(phrases.FINDINGS)


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b")


_MENTIONS = {name: _compile(pattern) for name, pattern in phrases.FINDINGS.items()}
_ANY_MENTION = _compile("|".join(phrases.FINDINGS.values()))
_OTHER_ABNORMALITY = _compile(phrases.OTHER_ABNORMALITY)
_NORMAL = _compile(phrases.NORMAL)
_NORMAL_HEART = _compile(phrases.NORMAL_HEART)
_CLEAR_LUNGS = _compile(phrases.CLEAR_LUNGS)
_ANOTHER_STATEMENT = re.compile(phrases.ANOTHER_STATEMENT)
_NOT_A_DENIAL = _compile(phrases.NOT_A_DENIAL)
_DENIES_NEXT = _compile(phrases.DENIES_NEXT)
_DENIES_PREVIOUS = _compile(phrases.DENIES_PREVIOUS)
_NEW_CLAUSE = re.compile(rf";|\b(?:{phrases.NEW_CLAUSE})\b")
_TWO_STATEMENTS = re.compile(phrases.TWO_STATEMENTS)


def label(report: str) -> frozenset[str]:
    """The `FINDINGS` that the report states, or suspects, in any of its sentences."""
    return frozenset(
        name
        for clause in _clauses(report)
        if _affirms(clause, _ANY_MENTION)
        for name, mention in _MENTIONS.items()
        if _affirms(clause, mention)
    )


def is_normal(report: str) -> bool:
    """The report says so outright, and states no finding nor any lesser abnormality."""
    clauses = list(_clauses(report))

    def states(phrase: re.Pattern[str]) -> bool:
        return any(_affirms(clause, phrase) for clause in clauses)

    says_so = states(_NORMAL) or (states(_NORMAL_HEART) and states(_CLEAR_LUNGS))
    return says_so and not states(_ANY_MENTION) and not states(_OTHER_ABNORMALITY)


def count_mentions(report: str) -> Counter[str]:
    """How often each finding is named, whether it is stated or denied."""
    return Counter(
        name
        for clause in _clauses(report)
        if _ANY_MENTION.search(clause)
        for name, mention in _MENTIONS.items()
        for _ in mention.finditer(clause)
    )


def _clauses(report: str) -> Iterator[str]:
    """In lower case. A denial reaches no further than its clause."""
    for sentence in split_sentences(report):
        text = _NOT_A_DENIAL.sub("~", sentence.lower().replace("-", " "))
        for clause in _NEW_CLAUSE.split(text):
            both = _TWO_STATEMENTS.fullmatch(clause)
            yield from both.groups() if both else [clause]


def _affirms(clause: str, mention: re.Pattern[str]) -> bool:
    return any(not _denied(clause, found) for found in mention.finditer(clause))


def _denied(clause: str, found: re.Match[str]) -> bool:
    if _DENIES_NEXT.search(clause, 0, found.start()):
        return True
    later = _DENIES_PREVIOUS.search(clause, found.end())
    if later is None:
        return False
    # "A, B and C are absent" denies all three, but "A is present and B is absent" only B.
    return not _ANOTHER_STATEMENT.search(clause, found.end(), later.start())
