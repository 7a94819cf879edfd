"""Files far beyond real data are refused with their cause, and long lists are streamed."""

import json
import os
import tracemalloc

import numpy as np
import pytest

from data.boxes import typed_json
from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DEPTH, MAX_DOCUMENT_BYTES, MAX_TEXT_BYTES
from tests.support.box_formats import WRITERS, Box, Scene, read, save

FILES = {
    "coco": "*.json",
    "yolo": "a.txt",
    "kitti": "a.txt",
    "voc": "a.xml",
    "bdd100k 2018": "*.json",
    "cityscapes": "*.json",
}
DEEP = "[" * MAX_DEPTH + "]" * MAX_DEPTH


def written(root, form):
    path = WRITERS[form](root, [Scene("a", [Box("car", (10, 10, 30, 30))])])
    return path, next(root.rglob(FILES[form]))


@pytest.mark.parametrize("form", FILES)
def test_a_file_past_its_size_limit(tmp_path, form):
    path, file = written(tmp_path, form)
    os.truncate(file, 1 + (MAX_TEXT_BYTES if file == path else MAX_DOCUMENT_BYTES))
    with pytest.raises(UserError, match=r"is larger than [\d,]+ MiB"):
        read(path)


@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        ("coco", '"images"', f'"info": {DEEP}, "images"'),
        ("bdd100k 2018", '"labels"', f'"extra": {DEEP}, "labels"'),
        ("cityscapes", '"objects"', f'"extra": {DEEP}, "objects"'),
        ("voc", "<size>", "<a>" * 500 + "</a>" * 500 + "<size>"),
    ],
    ids=lambda value: value[:12],
)
def test_deep_nesting(tmp_path, form, old, new):
    path, file = written(tmp_path, form)
    save(file, file.read_text().replace(old, new))
    with pytest.raises(UserError, match="nested more than 100 levels"):
        read(path)


def test_xml_entities(tmp_path):
    path, file = written(tmp_path, "voc")
    save(file, '<!DOCTYPE annotation [<!ENTITY c "car">]>' + file.read_text())
    with pytest.raises(UserError, match="declares XML entities"):
        read(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"names: [[{DEEP}]]", "nested more than"),
        ("a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]", "a name is a list"),
    ],
    ids=["nesting", "aliases"],
)
def test_yaml(tmp_path, text, cause):
    path, _ = written(tmp_path, "yolo")
    save(tmp_path / "data.yaml", text)
    with pytest.raises(UserError, match=cause):
        read(path)


@pytest.mark.parametrize("seed", range(8))
def test_a_streamed_list_equals_the_parsed_one_wherever_blocks_end(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(typed_json, "_BLOCK", int(rng.integers(1, 60)))
    texts = ["".join(rng.choice(list('{}[]"\\,: 가\n'), 8)) for _ in range(20)]
    entries = [{text: [{"a": text}, {}], "b": {"c": text}} for text in texts]
    path = save(
        tmp_path / "a.json", json.dumps(entries, indent=seed % 3 or None, ensure_ascii=False)
    )
    assert [json.loads(text) for text in typed_json.list_entries(path, None)] == entries


@pytest.mark.parametrize("text", ['[{}, {"a": 1', "[{}, {}", "[{} {}]", "[{}, 1, {}]", "[{}] [{}]"])
def test_a_damaged_list_is_never_read_in_part(tmp_path, text):
    with pytest.raises(UserError, match=r"after entry \d"):
        list(typed_json.list_entries(save(tmp_path / "a.json", text), None))


def test_a_list_is_never_in_memory_as_a_whole(tmp_path):
    path = save(tmp_path / "a.json", [{"name": "x" * 10_000}] * 2000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in typed_json.list_entries(path, None)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
