"""Makes decoded text fit to read."""

import re

from models.captioner.text.sentences import split_sentences

# Control characters, and what is left of a character whose bytes were not all generated.
_DEBRIS = re.compile(r"[\x00-\x1f\x7f-\x9f\ufffd]")


def readable(decoded: str) -> str:
    """One line, on which no sentence stands twice.

    A sentence that was cut short is dropped if it is only the start of an earlier one, or the
    number of an item.
    """
    kept: dict[str, str] = {}
    for sentence in split_sentences(" ".join(_DEBRIS.sub(" ", decoded).split())):
        words = " ".join(re.findall(r"\w+", sentence.casefold()))
        echoes = sentence[-1].isalnum() and any(earlier.startswith(words) for earlier in kept)
        if re.search(r"[^\W\d]", words) and not echoes:
            kept.setdefault(words, sentence)
    return " ".join(kept.values())
