import math
import random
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
        self.rows = []

    def reorder(self, rows):
        self.said = [self.said[row] for row in rows]
        self.rules = [self.rules[row] for row in rows]

    def keep(self, images):
        """The rules go with the rows."""

    def __call__(self, ids, state):
        self.rows.append(len(ids))
        self.said = [(*said, int(new)) for said, new in zip(self.said, ids, strict=True)]
        chances = torch.full((len(ids), 1, TOKENS.size), 1e-9)
        for row, (rule, said) in enumerate(zip(self.rules, self.said, strict=True)):
            for word, chance in (rule(said[1:]) or {STOP: 1}).items():
                chances[row, 0, word] = chance
        return chances.log()


def search(*rules, beams=2, **options):
    script = Script(rules, beams)
    found = BeamSearch(TOKENS, beams, 30, **options).run(script, script, len(rules), "cpu")
    return found.tolist(), script.rows


def test_two_beams_find_what_greedy_search_misses():
    rule = {(): {A: 0.6, B: 0.4}, (A,): {A: 0.55, C: 0.45}, (B,): {C: 1}}.get
    assert search(rule, beams=1)[0] == [[A, A, STOP]]
    assert search(rule, beams=2)[0] == [[B, C, STOP]]


def test_a_finished_image_leaves_the_batch_and_is_padded():
    short = {(): {A: 0.9, B: 0.1}}.get
    long = {(): {B: 0.9, A: 0.1}, (B,): {C: 1}, (B, C): {A: 1}}.get
    assert search(short, long) == ([[A, STOP, PAD, PAD], [B, C, A, STOP]], [4, 4, 2, 2])


def test_the_length_penalty_lets_a_longer_report_win():
    rule = {(): {A: 0.6, B: 0.4}, (B,): {C: 1}, (B, C): {A: 1}}.get
    assert search(rule)[0] == [[A, STOP]]
    assert search(rule, length_penalty=1.0)[0] == [[B, C, A, STOP]]


def chances_of(seed):
    def rule(said):
        draw = random.Random(f"{seed} {said}").random
        weights = {word: draw() ** 3 + 1e-3 for word in (A, B, C, STOP)}
        return {word: weight / sum(weights.values()) for word, weight in weights.items()}

    return rule


def plain_search(rule, beams, penalty):
    """One image, and all the steps."""
    kept = [((), 0.0)]
    for _ in range(30):
        grown = [beam for beam in kept if STOP in beam[0]] + [
            ((*said, word), total + math.log(chance))
            for said, total in kept
            for word, chance in rule(said).items()
            if STOP not in said and (said or word != STOP)
        ]
        kept = sorted(grown, key=lambda beam: -beam[1] / len(beam[0]) ** penalty)[:beams]
    return list(kept[0][0])


@pytest.mark.parametrize(("beams", "penalty"), [(1, 0.0), (2, 0.0), (2, 1.0), (3, 0.5)])
def test_leaving_early_changes_no_report(beams, penalty):
    rules = [chances_of(seed) for seed in range(40)]
    found, _ = search(*rules, beams=beams, length_penalty=penalty)
    assert [[word for word in row if word != PAD] for row in found] == [
        plain_search(rule, beams, penalty) for rule in rules
    ]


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
        ("1. No effusion. 2.", "1. No effusion."),
        ("Nodule of 1.5 cm. Nodule of 2.5 cm.", "Nodule of 1.5 cm. Nodule of 2.5 cm."),
        (" Clear\r\nlungs.\x1b . \ufffd", "Clear lungs."),
        ("흉수 없음. 흉수 없음. 심비대.", "흉수 없음. 심비대."),
    ],
)
def test_reports_are_readable_and_repeat_no_sentence(decoded, report):
    assert readable(decoded) == report
