"""Which part of a report is learnt: the findings and then the impression, unless one is chosen."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping

TEXT_COLUMNS = ("report", "findings", "impression")
_HEADINGS = {
    "findings": r"findings?(?: ?(?:and|&|/) ?impressions?)?",
    "impression": r"impressions?|conclusions?",
    "other": (
        r"(?:clinical |patient )?(?:indications?|history|information)|comparisons?"
        r"(?: exam| study| film)?|techniques?|(?:type of )?exam(?:ination)?|study|procedure|date"
        r"|reason for (?:exam(?:ination)?|study)|recommendation(?:s|\(s\))?|notifications?"
        r"|addendum|wet read|(?:electronically )?(?:signed|dictated|reported) by"
    ),
}
_NAMES = "|".join(f"(?P<{kind}>{names})" for kind, names in _HEADINGS.items())
# A heading begins a line or a sentence, or stands out by its capitals in a flattened report.
# It ends with a colon, unless it ends its line in capitals or has the line to itself.
_START = r"(?:(?P<line>^[ \t]*(?=[A-Z]))|^[ \t]*|(?<=[.!?;])[ ]*+|(?<=[a-z\d_:,] )(?=[A-Z]{4}))"
_END = r"[ \t]*(?::|(?(line)|(?<=[A-Z]))$)"
_HEADING = re.compile(rf"{_START}(?i:{_NAMES}){_END}", re.MULTILINE)
_MAY_BE_CUT = re.compile(r"(?:finding|impression|conclusion)s?[ \t]*(?::|\n)")
_EXAMINATION = re.compile(
    r"^(?=[^a-z:\n]*(?:CHEST|VIEW|RADIOGRAPH))[^a-z:\n]{1,80}(?::|$)", re.MULTILINE
)
"""A title such as `PA AND LATERAL CHEST:`, which older reports have in place of `FINDINGS:`."""
_PARAGRAPH_BREAK = re.compile(r"\n[ \t]*\n")


def chosen_text(cells: Mapping[str, str], section: str | None) -> tuple[str, bool]:
    """And whether text outside both sections was cut off. Line breaks may end a statement."""
    report, findings, impression = cells["report"], cells["findings"], cells["impression"]
    has_own_cell = section in ("findings", "impression") and (findings or impression)
    is_shortened = False
    if report and not has_own_cell:
        findings, impression = report, ""
        if section != "whole" and _has_sections(report):
            findings, impression = cut(report)
            is_shortened = _words(findings) + _words(impression) < _words(_HEADING.sub(" ", report))
    findings = "" if section == "impression" else _tidy(findings)
    impression = "" if section == "findings" else _tidy(impression)
    if impression and findings[-1:].isalnum():
        findings += "."  # or a negation would run on into the impression
    return f"{findings} {impression}".strip(), is_shortened


def cut(report: str) -> tuple[str, str]:
    """The findings and the impression. Without their heading, the findings are the loose text.

    Only known headings end a section, so `LUNGS:` stays within the findings. Before the
    impression, one such as `COMPARISON:` takes a single paragraph, and the text then goes on.
    """
    headings = list(_HEADING.finditer(report))
    ends = [*(heading.start() for heading in headings), len(report)]
    parts = defaultdict(list)
    loose = [report[: ends[0]]]
    for heading, end in zip(headings, ends[1:], strict=True):
        body = report[heading.end() : end].strip()
        parts[heading.lastgroup].append(body)
        if heading.lastgroup == "other" and "impression" not in parts:
            (parts["findings"] or loose).extend(_PARAGRAPH_BREAK.split(body)[1:])
    findings = parts["findings"] or [_EXAMINATION.sub("", text) for text in loose]
    return "\n\n".join(findings).strip(), "\n\n".join(parts["impression"]).strip()


def unwrapped(text: str) -> str:
    """A line a paragraph, for text that was wrapped to a width."""
    return _tidy("\n".join(" ".join(part.split()) for part in _PARAGRAPH_BREAK.split(text)))


def _has_sections(report: str) -> bool:
    if not (":" in report or "\n" in report) or not _MAY_BE_CUT.search(report.lower()):
        return False
    return any(heading.lastgroup != "other" for heading in _HEADING.finditer(report))


def _words(text: str) -> int:
    return len(text.split())


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFC", text)  # macOS may save Hangul and accents decomposed
    if text.isprintable() and "  " not in text:
        return text.strip()
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
