"""Where a report's sentences end, for the tokenizer and the labeller alike."""

import re
import unicodedata

from models.captioner.text.lines import join_lines

END_MARKS = ".?!。"
_ABBREVIATIONS = ("approx", "cf", "dr", "e.g", "fig", "i.e", "mr", "mrs", "prof", "vs")
_NOT_ABBREVIATED = "".join(rf"(?<!\b{re.escape(word)})" for word in _ABBREVIATIONS)
# A mark ends a sentence before a space, or where one was forgotten: "clear.No", but not "1.5 cm".
_END = re.compile(
    rf"(?=[{END_MARKS}])(?i:{_NOT_ABBREVIATED})(?:[.?!](?= |$)|(?<=[a-z]{{2}})\.(?=[A-Z])|。)"
)
_ITEM_NUMBER = re.compile(r"(.*: ?)?\d{1,2}\.")


def split_sentences(report: str) -> list[str]:
    """Each with its mark, if it has one."""
    text = join_lines(unicodedata.normalize("NFC", report))
    sentences, start = [], 0
    for end in _END.finditer(text):
        sentence = text[start : end.end()].strip()
        if not _ITEM_NUMBER.fullmatch(sentence):
            sentences.append(sentence)
            start = end.end()
    if rest := text[start:].strip():
        sentences.append(rest)
    return sentences
