"""The one tokenizer of all sites: byte-level BPE, made from no private text.

A report is encoded a sentence at a time. The capital that opens a sentence is dropped and put back,
so that a word has one token wherever it stands. The closing mark is a token of its own, so that the
point in "1.5 cm" is never taken for the end of a sentence.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from fedsilo_core.errors import UserError
from fedsilo_core.files import read_text
from models.captioner.text.merges import ALPHABET, learn_merges, spell
from models.captioner.text.sentences import END_MARKS, split_sentences
from models.captioner.text.words import WORDS

_SPECIAL = {name: f"<|report:{name}|>" for name in ("pad", "start", "stop")}
_SPECIAL |= {mark: f"<|report:end-{ord(mark):04x}|>" for mark in END_MARKS}
MIN_SIZE = len(ALPHABET) + len(_SPECIAL)
# Letters of any script, underscores, or one ASCII digit or sign; each with the space before it.
_PIECE = r" ?[^ -@\[-`{-~]+| ?_+| ?[!-~]"
_FIRST_WORD = re.compile(r"^((?:\d{1,2}[.)] )?)([^\W\d_]\w*)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@functools.cache
def default_tokenizer() -> str:
    """As JSON. Each word of the list is one token, and their common parts spell all others."""
    words = [f" {word}" for word in WORDS]
    return _build(dict.fromkeys(words, 1), whole_words=[*words, *(f" {c}" for c in "0123456789(")])


def train_tokenizer(corpus: Path, size: int) -> str:
    """From a public text file, with at most `size` tokens. Its words will reach every site."""
    if size < MIN_SIZE:
        raise UserError(f"a tokenizer needs at least {MIN_SIZE} tokens, not {size}")
    lines = read_text(corpus).splitlines()
    bodies = (body for line in lines for body, _ in _sentences(line))
    counts = Counter(piece for body in bodies for piece in re.findall(_PIECE, body))
    if not counts:
        raise UserError(f"{corpus} holds no text to make a tokenizer from")
    return _build(counts, size=size)


def load_tokenizer(path: Path) -> str:
    """A `tokenizer.json` of the `tokenizers` library, with our special tokens added."""
    try:
        tokenizer = Tokenizer.from_str(read_text(path))
        tokenizer.padding = tokenizer.truncation = None
        json_text = _with_special_tokens(tokenizer)
        ReportTokenizer(json_text)
    except ValueError as error:
        raise UserError(f"{path} is not a usable tokenizer.json ({error})") from None
    return json_text


class ReportTokenizer:
    def __init__(self, json_text: str) -> None:
        self._tokenizer = Tokenizer.from_str(json_text).compile()
        vocabulary = self._tokenizer.get_vocab()
        ids = {name: vocabulary[token] for name, token in _SPECIAL.items()}
        self.size = max(vocabulary.values()) + 1
        self.pad, self.start, self.stop = ids["pad"], ids["start"], ids["stop"]
        self._end_ids = {mark: ids[mark] for mark in END_MARKS}
        self._end_marks = {ids[mark]: mark for mark in END_MARKS}
        self.sentence_ends = frozenset(self._end_marks)

    def encode(self, text: str) -> list[int]:
        """Without start and stop."""
        ids: list[int] = []
        for body, mark in _sentences(text):
            if body.strip():
                ids += self._tokenizer.encode(
                    body, add_special_tokens=False, encode_special_tokens=True
                ).ids
            if mark:
                ids.append(self._end_ids[mark])
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """One line of text. Pad, start and stop are left out."""
        text = ""
        sentence: list[int] = []
        for token in (*ids, None):
            if token is not None and token not in self._end_marks:
                sentence.append(token)
                continue
            body = " ".join(_CONTROL.sub(" ", self._tokenizer.decode(sentence)).split())
            space = " " if body and text and not text.endswith("。") else ""
            mark = "" if token is None else self._end_marks[token]
            text += space + _FIRST_WORD.sub(_capitalised, body) + mark
            sentence = []
        return text


def _sentences(text: str) -> Iterable[tuple[str, str]]:
    """Each one's text as the BPE model sees it, and its closing mark."""
    if text.isupper() and text.isascii():  # as old report systems print; acronyms stay
        text = re.sub(r"[A-Z]+", lambda m: m[0] if m[0] in WORDS else m[0].lower(), text)
    for sentence in split_sentences(text):
        body, mark = (sentence[:-1], sentence[-1]) if sentence[-1] in END_MARKS else (sentence, "")
        yield " " + _FIRST_WORD.sub(_uncapitalised, body.strip()), mark


def _uncapitalised(first: re.Match[str]) -> str:
    number, word = first.groups()
    return number + (word.lower() if word.lower().capitalize() == word else word)


def _capitalised(first: re.Match[str]) -> str:
    number, word = first.groups()
    return number + (word.capitalize() if word.islower() else word)


def _build(
    counts: Mapping[str, int], *, size: int | None = None, whole_words: Iterable[str] = ()
) -> str:
    tokens = dict.fromkeys(ALPHABET)
    merges = []
    for pair in learn_merges(counts):
        if len(tokens) + len(_SPECIAL) == size:
            break
        merges.append(pair)
        tokens["".join(pair)] = None
    tokens |= dict.fromkeys(map(spell, whole_words))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True, byte_level=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_PIECE))
    tokenizer.decoder = decoders.ByteLevel()
    return _with_special_tokens(tokenizer)


def _with_special_tokens(tokenizer: Tokenizer) -> str:
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    return tokenizer.to_str()
