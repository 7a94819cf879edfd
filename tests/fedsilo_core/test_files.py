import os
import time

import pytest

from fedsilo_core.errors import UserError
from fedsilo_core.files import MAX_DEPTH, read_json, read_text, read_toml, read_xml
from tests.support.report_files import put


def test_text_full_of_nul_is_refused_and_only_data_is_told_of_the_setting(tmp_path):
    path = put(tmp_path / "a", "a = 1".encode("utf-16-le"))
    for encoding in (None, "cp1252"):
        with pytest.raises(UserError, match="`encoding`"):
            read_text(path, encoding)
    with pytest.raises(UserError, match=r"save it as UTF-8$"):
        read_toml(path)


@pytest.mark.parametrize(
    ("reader", "text", "message"),
    [
        (read_json, "[" * 10**5, "nested"),
        (read_json, "1" * 10**4, "digits"),
        (read_xml, '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
    ],
    ids=range(3),
)
def test_text_past_a_limit_is_refused(tmp_path, reader, text, message):
    with pytest.raises(UserError, match=message):
        reader(put(tmp_path / "a", text))


NESTED = {
    "json": (read_json, lambda n: '[[], {"a": "\\"]]"}, ' * (n - 1) + "[0]" + "]" * (n - 1)),
    "toml list": (read_toml, lambda n: "a = " + "[" * (n - 1) + "]" * (n - 1)),
    "toml key": (read_toml, lambda n: "a." * (n - 1) + "a = 1"),
    "toml table": (read_toml, lambda n: "[" + "a." * (n - 2) + "a]"),
    "xml": (read_xml, lambda n: "<a>" * n + "</a>" * n),
}


@pytest.mark.parametrize("form", NESTED)
def test_nesting_has_one_limit_and_a_quick_refusal(tmp_path, form):
    reader, nested = NESTED[form]
    assert reader(put(tmp_path / "a", nested(MAX_DEPTH))) is not None
    start = time.process_time()
    for depth in (MAX_DEPTH + 1, 50_000):
        with pytest.raises(UserError, match="nested more than 100 levels"):
            reader(put(tmp_path / "a", nested(depth)))
    assert time.process_time() - start < 2


def test_brackets_and_dots_in_text_are_no_nesting(tmp_path):
    text = "[" * 200 + "]" * 200
    assert read_json(put(tmp_path / "a", f'["\\\\", "{text}"]')) == ["\\", text]
    assert len(read_toml(put(tmp_path / "a", "a = [\n" + "1.5, " * 200 + "]"))["a"]) == 200


def test_a_huge_file_or_a_pipe_is_refused_unread(tmp_path):
    os.truncate(put(tmp_path / "a", ""), 2**32 + 1)
    with pytest.raises(UserError, match="larger than 4,096 MiB"):
        read_json(tmp_path / "a")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="pipe or a device"):
        read_text(tmp_path / "pipe")
