import itertools
import math
import os
import shutil

import numpy as np
import pytest

from data.synthetic.phantoms import studies
from models.captioner.text import meteor
from models.captioner.text.agreement import Agreement, finding_table
from models.captioner.text.scores import score_reports

TRUE = [
    "There is a small left pleural effusion.",
    "The heart is mildly enlarged. No effusion.",
    "A large right pneumothorax is present. Small effusion.",
    "There is no pleural effusion or pneumothorax.",
]
GENERATED = [TRUE[0], "There is a left pleural effusion.", "Right pneumothorax.", TRUE[3]]


def score(generated, true=TRUE, final=False):
    return score_reports(generated, true, final=final)


def phantom_reports(split):
    return [study.report for study in studies("target", split, 100)]


def test_perfect_reports_score_perfectly_and_nothing_is_printed(capfd):
    scores = score(TRUE)
    for name in ("bleu1", "bleu4", "rouge_l", "finding_f1", "distinct_share"):
        assert scores[name] == pytest.approx(1)
    assert scores["cider"] == pytest.approx(10)
    assert scores["ignores_image"] == 0
    assert "meteor" not in scores
    assert {type(value) for value in scores.values()} == {float}
    assert capfd.readouterr() == ("", "")


def test_scores_worked_by_hand():
    one = score(["The heart, 1.5 cm."], ["the heart is 1.5 cm"])
    assert one["bleu1"] == pytest.approx(math.exp(1 - 5 / 4))
    assert one["rouge_l"] == pytest.approx(2.44 * 0.8 / (0.8 + 1.44))
    scores = score(GENERATED)
    by_finding = {k: v for k, v in scores.items() if k.startswith("finding_f1/")}
    assert by_finding == {
        "finding_f1/cardiomegaly": 0,
        "finding_f1/effusion": 0.5,
        "finding_f1/pneumothorax": 1,
    }
    assert scores["finding_f1"] == 0.5
    assert (scores["words_generated/effusion"], scores["words_true/effusion"]) == (3, 4)


def test_the_closed_forms_equal_trying_every_shuffle():
    said, true = finding_table(GENERATED), finding_table(TRUE)
    f1 = {p: Agreement(said[list(p)], true).f1() for p in itertools.permutations(range(4))}
    moved = [value for p, value in f1.items() if all(i != j for i, j in enumerate(p))]
    agreement, values = Agreement(said, true), list(f1.values())
    assert agreement.f1_shuffled() == pytest.approx(np.mean(moved))
    expected = (agreement.f1() - np.mean(values)) / np.std(values)
    assert agreement._standard_score(agreement._said) == pytest.approx(expected)


def test_a_model_that_ignores_the_image_is_flagged_even_if_its_reports_vary():
    true, others = phantom_reports("test"), phantom_reports("unlabelled")
    constant, varied = score(others[:1] * 100, true), score(others, true)
    assert constant["ignores_image"] == varied["ignores_image"] == 1
    assert constant["distinct_share"] == 0.01 < 0.9 < varied["distinct_share"]
    assert constant["finding_f1"] == pytest.approx(constant["finding_f1_shuffled"])
    assert score(true[:40] + others[40:], true)["ignores_image"] == 0


def test_without_known_findings_only_a_constant_model_is_flagged():
    true = ["흉수 있음.", "심장 비대."]
    assert score(true, true)["finding_f1"] is None
    assert score(true, true)["ignores_image"] == 0
    assert score(true[:1] * 2, true)["ignores_image"] == 1


def test_the_constant_is_the_most_typical_report_and_never_meets_its_own_study():
    true = [TRUE[3]] * 3 + TRUE[:3]
    scores, constant = score(true, true), score([TRUE[3]] * 6, true)
    for name in ("bleu1", "bleu4", "rouge_l", "cider", "finding_f1"):
        assert scores[f"constant_{name}"] == constant[name]
    assert score(["a b", "c d"], ["a b", "c d"])["constant_rouge_l"] == 0


def test_the_order_of_studies_does_not_matter():
    assert score(GENERATED[::-1], TRUE[::-1]) == pytest.approx(score(GENERATED))


def test_one_study_leaves_comparisons_undefined_and_empty_reports_score_nothing():
    one = score(TRUE[:1], TRUE[:1])
    assert one["cider"] is one["finding_f1_shuffled"] is one["constant_bleu4"] is None
    empty = score([""] * 4)
    assert empty["bleu1"] == empty["rouge_l"] == empty["cider"] == empty["finding_f1"] == 0


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_no_separator_shifts_a_score_and_one_java_serves_every_call():
    clean = score(GENERATED, final=True)
    java = meteor._java()
    assert 0.1 < clean["meteor"] < 0.9
    for separator in ("\r", "\n", "\r\n", "\f", "\u2028", " ||| ", "|||"):
        generated, true = ([r.replace(" ", separator) for r in side] for side in (GENERATED, TRUE))
        assert score(generated, true, final=True) == clean
    assert score(["", "흉수"], ["흉수", "..."], final=True)["meteor"] == 0
    assert meteor._java() is java


@pytest.mark.parametrize("script", [None, "#!/bin/sh\nexit 1", "#!/bin/sh\nexec {sleep} 60", "?"])
def test_a_missing_broken_or_silent_java_costs_only_meteor(script, tmp_path, monkeypatch, caplog):
    if script:
        (tmp_path / "java").write_text(script.format(sleep=shutil.which("sleep")))
        (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    monkeypatch.setattr(meteor, "START_SECONDS", 0.1)
    monkeypatch.setattr(meteor, "SECONDS_A_REPORT", 0)
    meteor._java.cache_clear()
    meteor._warn_once.cache_clear()
    for _ in range(2):
        assert score(GENERATED, final=True) == score(GENERATED)
    assert [m.partition(":")[0] for m in caplog.messages] == ["METEOR is left out"]


def test_a_line_break_between_statements_counts_as_a_full_stop():
    assert score(GENERATED, [report.replace(". ", "\n") for report in TRUE]) == score(GENERATED)
    assert score(["Effusion."], ["No pneumothorax\nEffusion"])["finding_f1"] == 1


@pytest.mark.parametrize(
    "report",
    [
        "Kein Pneumothorax.",
        "Pas de pneumothorax ni de fracture.",
        "Sin edema.",
        "No hay edema.",
        "Right pleural effusion 없음.",
    ],
)
def test_another_language_has_no_finding_scores(report):
    scores = score([report] * 2, [report] * 2)
    assert {value for name, value in scores.items() if "finding" in name or "/" in name} == {None}
    assert scores["not_english"] == scores["rouge_l"] == 1
