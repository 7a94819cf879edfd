import itertools
import json
import os
import subprocess
import sys

import pytest
from tokenizers import Padding, Tokenizer, Truncation, decoders, models, pre_tokenizers

from benchmarks.labeller import read_collection, tokens_per_word
from fedsilo_core.errors import UserError
from models.captioner.text.merges import learn_merges
from models.captioner.text.tokenizer import (
    ReportTokenizer,
    default_tokenizer,
    load_tokenizer,
    train_tokenizer,
)
from models.captioner.text.words import WORDS

KOREAN = "심장 비대가 있습니다. 흉수는 없습니다."


@pytest.fixture(scope="module")
def tokenizer():
    return ReportTokenizer(default_tokenizer())


@pytest.mark.parametrize(
    "text",
    [
        "A 1.5 cm nodule (T7-T8), e.g. a granuloma. COPD? pH is 7.1!",
        "1. No effusion. 2. X-ray of XXXX",
        KOREAN,
        "心脏正常。无积液。",
        "Große Herzsilhouette. İki taraflı sıvı. Выпота нет. फेफड़े साफ़ हैं 🫁",
        "",
    ],
)
def test_text_survives_a_round_trip(tokenizer, text):
    ids = [tokenizer.start, *tokenizer.encode(text), tokenizer.stop, tokenizer.pad]
    assert tokenizer.decode(ids) == text
    assert max(ids) < tokenizer.size


@pytest.mark.parametrize(
    "text",
    ["no  effusion .\r\nclear lungs.", "NO EFFUSION. CLEAR LUNGS.", "No effusion.Clear lungs."],
)
def test_untidy_text_comes_out_readable(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == "No effusion. Clear lungs."


def test_any_ids_decode_to_one_line(tokenizer):
    assert len(tokenizer.decode(range(tokenizer.size)).splitlines()) == 1


def test_a_listed_word_is_one_token_wherever_it_stands(tokenizer):
    assert {len(tokenizer.encode(word)) for word in WORDS} == {1}
    assert tokenizer.encode("Effusion") == tokenizer.encode("no effusion")[1:]


def test_only_a_sentence_ends_with_a_sentence_end(tokenizer):
    ids = tokenizer.encode("1. A 1.5 cm nodule vs. scar.")
    assert [i for i, token in enumerate(ids) if token in tokenizer.sentence_ends] == [len(ids) - 1]


def test_the_text_of_a_special_token_stays_text(tokenizer):
    special = {tokenizer.pad, tokenizer.start, tokenizer.stop} | tokenizer.sentence_ends
    names = [token["content"] for token in json.loads(default_tokenizer())["added_tokens"]]
    assert len(special) == len(names) == 7
    for name in names:
        assert not special & set(tokenizer.encode(name))
        assert tokenizer.decode(tokenizer.encode(name)) == name


def test_another_process_builds_the_same_tokenizer():
    code = "import models.captioner.text.tokenizer as t; print(ascii(t.default_tokenizer()))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    built = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert built.strip() == ascii(default_tokenizer())


def test_merges_go_by_frequency():
    merges = learn_merges({"abc": 3, "bcd": 2, "aaa": 2, "xy": 1})
    assert list(itertools.starmap(str.__add__, merges)) == ["bc", "aa", "abc", "aaa", "bcd"]


def test_a_corpus_shortens_its_own_language_within_the_size(tokenizer, tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(f"{KOREAN}\n" * 3, encoding="utf-8")
    trained = ReportTokenizer(train_tokenizer(corpus, 290))
    assert trained.size == 290
    assert len(trained.encode(KOREAN)) < len(tokenizer.encode(KOREAN)) / 2
    assert trained.decode(trained.encode(f"{KOREAN} No effusion.")) == f"{KOREAN} No effusion."
    with pytest.raises(UserError, match="at least 263"):
        train_tokenizer(corpus, 100)
    corpus.write_text("\n")
    with pytest.raises(UserError, match="no text"):
        train_tokenizer(corpus, 300)


def test_a_foreign_tokenizer_gains_our_tokens_and_neither_pads_nor_truncates(tmp_path):
    foreign = Tokenizer(models.WordPiece({"[UNK]": 0, "no": 1, "eff": 2, "##usion": 3}))
    foreign.pre_tokenizer, foreign.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    foreign.padding, foreign.truncation = Padding(length=9), Truncation(max_length=2)
    path = tmp_path / "tokenizer.json"
    foreign.save(str(path))
    loaded = ReportTokenizer(load_tokenizer(path))
    assert loaded.size == 11
    assert loaded.encode("No effusion.")[:-1] == [1, 2, 3]
    assert loaded.decode(loaded.encode("No effusion.")) == "No effusion."


def test_our_own_file_loads_unchanged_and_another_file_is_refused(tmp_path):
    path = tmp_path / "tokenizer.json"
    path.write_text(default_tokenizer(), encoding="utf-8")
    assert json.loads(load_tokenizer(path)) == json.loads(default_tokenizer())
    for text in ("words", "{}", '{"model": {"type": "Other"}}'):
        path.write_text(text)
        with pytest.raises(UserError, match="not a usable tokenizer"):
            load_tokenizer(path)


def test_open_i_takes_at_most_one_and_a_half_tokens_a_word(real_data):
    reports = read_collection(real_data / "data/formats/open-i/NLMCXR_reports.tgz")
    assert tokens_per_word([report.text for report in reports]) <= 1.5
