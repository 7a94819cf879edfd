"""Learning byte-pair merges (Sennrich et al. 2016), which `tokenizers` only applies."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

Pair = tuple[str, str]

# `tokenizer.json` spells a byte as itself if that is visible, or else as a letter from U+0100.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
ALPHABET = tuple(chr(256 + _HIDDEN.index(b)) if b in _HIDDEN else chr(b) for b in range(256))


def spell(word: str) -> str:
    """A character of `ALPHABET` for each UTF-8 byte."""
    return "".join(ALPHABET[byte] for byte in word.encode())


def learn_merges(word_counts: Mapping[str, int]) -> Iterator[Pair]:
    """The most frequent pair first, ties in alphabetical order, until no pair occurs twice."""
    words = {word: list(spell(word)) for word in word_counts}
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[str]] = defaultdict(set)
    changed: set[Pair] = set()
    queue: list[tuple[int, Pair]] = []

    def tally(word: str, sign: int) -> None:
        for pair in pairwise(words[word]):
            counts[pair] += sign * word_counts[word]
            holders[pair].add(word)
            changed.add(pair)

    for word in words:
        tally(word, 1)
    while True:
        while changed:
            pair = changed.pop()
            if counts[pair] > 1:
                heapq.heappush(queue, (-counts[pair], pair))
        while queue and -queue[0][0] != counts[queue[0][1]]:
            heapq.heappop(queue)  # its count has changed since
        if not queue:
            return
        _, best = heapq.heappop(queue)
        yield best
        for word in holders.pop(best):
            tally(word, -1)
            words[word] = _merged(words[word], best)
            tally(word, 1)


def _merged(pieces: list[str], pair: Pair) -> list[str]:
    merged: list[str] = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] += piece
        else:
            merged.append(piece)
    return merged
