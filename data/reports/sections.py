"""Which part of a report is learnt: the findings and then the impression, unless one is chosen."""

import re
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
_START = r"(?:^[ \t]*|(?<=[.!?;] )[ ]*|(?<=[a-z\d_:] )(?=[A-Z]{4}))"
_HEADING = re.compile(rf"{_START}(?i:{_NAMES})[ \t]*(?::|(?<=[A-Z])$)", re.MULTILINE)
_MAY_BE_CUT = re.compile(r"(?:finding|impression|conclusion)s?[ \t]*(?::|\n)")
_EXAMINATION = re.compile(
    r"^(?=[^a-z:\n]*(?:CHEST|VIEW|RADIOGRAPH))[^a-z:\n]{1,80}(?::|$)", re.MULTILINE
)
"""A title such as `PA AND LATERAL CHEST:`, which older reports have in place of `FINDINGS:`."""
_PARAGRAPH_BREAK = re.compile(r"\n[ \t]*\n")


def chosen_text(cells: Mapping[str, str], section: str | None) -> str:
    """Line breaks stay, since one may end a statement."""
    report, findings, impression = cells["report"], cells["findings"], cells["impression"]
    has_own_cell = section in ("findings", "impression") and (findings or impression)
    if report and not has_own_cell:
        is_cut = section != "whole" and _has_sections(report)
        findings, impression = cut(report) if is_cut else (report, "")
    findings = "" if section == "impression" else _tidy(findings)
    impression = "" if section == "findings" else _tidy(impression)
    if impression and findings[-1:].isalnum():
        findings += "."  # or a negation would run on into the impression
    return f"{findings} {impression}".strip()


def cut(report: str) -> tuple[str, str]:
    """The findings and the impression. Without their heading, the findings are the loose text.

    Only known headings end a section, so `LUNGS:` stays within the findings.
    """
    headings = list(_HEADING.finditer(report))
    ends = [*(heading.start() for heading in headings), len(report)]
    parts = defaultdict(list)
    loose = [report[: ends[0]]]
    for heading, end in zip(headings, ends[1:], strict=True):
        body = report[heading.end() : end].strip()
        parts[heading.lastgroup].append(body)
        if heading.lastgroup == "other" and "impression" not in parts:
            loose += _PARAGRAPH_BREAK.split(body)[1:]
    findings = parts["findings"] or [_EXAMINATION.sub("", text) for text in loose]
    return "\n\n".join(findings).strip(), "\n\n".join(parts["impression"]).strip()


def unwrapped(text: str) -> str:
    """A line a paragraph, for text that was wrapped to a width."""
    return _tidy("\n".join(" ".join(part.split()) for part in _PARAGRAPH_BREAK.split(text)))


def _has_sections(report: str) -> bool:
    if not (":" in report or "\n" in report) or not _MAY_BE_CUT.search(report.lower()):
        return False
    return any(heading.lastgroup != "other" for heading in _HEADING.finditer(report))


def _tidy(text: str) -> str:
    if text.isprintable() and "  " not in text:
        return text.strip()
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
