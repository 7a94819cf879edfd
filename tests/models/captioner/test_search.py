from types import SimpleNamespace

import pytest
import torch

from models.captioner.prose import readable
from models.captioner.search import LOOP_SENTENCES, BeamSearch

PAD, START, STOP, DOT, A, B, C = range(7)
TOKENS = SimpleNamespace(size=7, pad=PAD, start=START, stop=STOP, sentence_ends={DOT})


class Script:
    """A decoder and its state. Each image has a rule: words so far → {next word: probability}."""

    def __init__(self, rules, beams):
        self.rules = [rule for rule in rules for _ in range(beams)]
        self.said = [()] * len(self.rules)
        self.calls = 0

    def reorder(self, rows):
        self.said = [self.said[row] for row in rows]

    def __call__(self, ids, state):
        self.calls += 1
        self.said = [(*said, int(new)) for said, new in zip(self.said, ids, strict=True)]
        chances = torch.full((len(ids), 1, TOKENS.size), 1e-9)
        for row, (rule, said) in enumerate(zip(self.rules, self.said, strict=True)):
            for word, chance in (rule(said[1:]) or {STOP: 1}).items():
                chances[row, 0, word] = chance
        return chances.log()


def search(*rules, beams=2, **options):
    script = Script(rules, beams)
    found = BeamSearch(TOKENS, beams, 30, **options).run(script, script, len(rules), "cpu")
    return found.tolist(), script.calls


def test_two_beams_find_what_greedy_search_misses():
    rule = {(): {A: 0.6, B: 0.4}, (A,): {A: 0.55, C: 0.45}, (B,): {C: 1}}.get
    assert search(rule, beams=1)[0] == [[A, A, STOP]]
    assert search(rule, beams=2)[0] == [[B, C, STOP]]


def test_it_stops_with_the_last_beam_and_pads_the_others():
    short = {(): {A: 0.9, B: 0.1}}.get
    long = {(): {B: 0.9, A: 0.1}, (B,): {C: 1}, (B, C): {A: 1}}.get
    assert search(short, long) == ([[A, STOP, PAD, PAD], [B, C, A, STOP]], 4)


def test_the_length_penalty_lets_a_longer_report_win():
    rule = {(): {A: 0.6, B: 0.4}, (B,): {C: 1}, (B, C): {A: 1}}.get
    assert search(rule)[0] == [[A, STOP, PAD, PAD]]
    assert search(rule, length_penalty=1.0)[0] == [[B, C, A, STOP]]


def test_a_report_is_never_empty_and_holds_no_marker():
    rule = {(): {STOP: 0.5, PAD: 0.2, START: 0.2, C: 0.1}}.get
    assert search(rule, beams=1)[0] == [[C, STOP]]


def test_a_loop_of_sentences_is_stopped():
    loop = [A, DOT, B, C, DOT] * 6
    (found,), _ = search(lambda said: {loop[len(said)]: 1}, beams=1)
    assert found[-1] == STOP
    assert found.count(DOT) == 2 + LOOP_SENTENCES


def test_a_report_goes_on_after_one_repeated_sentence():
    words = [A, DOT, A, DOT, B, DOT, A, DOT, C, DOT, A, DOT, A, B, DOT, STOP]
    assert search(lambda said: {words[len(said)]: 1}, beams=1)[0] == [words]


@pytest.mark.parametrize(
    ("decoded", "report"),
    [
        ("No effusion. Small heart. no  effusion.", "No effusion. Small heart."),
        ("No effusion. Small heart. No eff", "No effusion. Small heart."),
        ("No effusion. Small hea", "No effusion. Small hea"),
        ("Nodule of 1.5 cm. Nodule of 2.5 cm.", "Nodule of 1.5 cm. Nodule of 2.5 cm."),
        (" Clear\r\nlungs.\x1b . \ufffd", "Clear lungs."),
        ("흉수 없음. 흉수 없음. 심비대.", "흉수 없음. 심비대."),
    ],
)
def test_reports_are_readable_and_repeat_no_sentence(decoded, report):
    assert readable(decoded) == report
