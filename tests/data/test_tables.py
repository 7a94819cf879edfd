import gzip
import re
import unicodedata
import zipfile

import openpyxl
import pytest

from data.dataset import SiteData, Source
from data.reports import read_reports
from fedsilo_core.errors import UserError
from tests.support.report_files import put, write_workbook

TABLE = "image,report\na.png,흉수 있음.\n"


@pytest.fixture
def read(tmp_path):
    for name in "abc":
        put(tmp_path / f"{name}.png")

    def read(content, name="t.csv", strict=True, **settings):
        path = tmp_path / name if content is None else put(tmp_path / name, content)
        return read_reports(Source(path=path, **settings), strict=strict)

    return read


@pytest.mark.parametrize("encoding", ["cp949", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_needs_the_setting(read, encoding):
    with pytest.raises(UserError, match=r"not UTF-8 text.*`encoding`"):
        read(TABLE.encode(encoding))
    assert read(TABLE.encode(encoding), encoding=encoding).samples[0].report == "흉수 있음."


@pytest.mark.parametrize("name", ["t.csv.gz", "t.tgz", "t.xlsx"])
def test_an_archive_that_is_a_bomb_or_damaged_is_refused(read, tmp_path, name):
    put(tmp_path / name, gzip.compress(filling := bytes(17 * 2**20)))
    if name == "t.xlsx":
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/sharedStrings.xml", filling)
    with pytest.raises(UserError, match="more than 200 times its size"):
        read(None, name)
    with pytest.raises(UserError, match="cannot read"):
        read((tmp_path / name).read_bytes()[:100], name)


def test_a_workbook_with_entities_is_refused(read, tmp_path):
    with zipfile.ZipFile(write_workbook(tmp_path / "a.xlsx", a=[["image", "report"]])) as sound:
        parts = {name: sound.read(name) for name in sound.namelist()}
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, b'<!DOCTYPE a [<!ENTITY b "c">]>' * ("sheet1" in name) + part)
    with pytest.raises(UserError, match="EntitiesForbidden"):
        read(None, "t.xlsx")


def test_a_workbook_reads_as_it_is_shown(read, tmp_path):
    rows = [["Export"], [], [None, "Image", "Patient ID", "Normal", "Report"], []]
    rows += [[None, "a.png", 7, True, "One_x000D_\nTwo"], [None, "b.png", 8.0, 0, "#N/A"]]
    book = openpyxl.load_workbook(write_workbook(tmp_path / "t.xlsx", notes=[["Hi"]], list=rows))
    book["list"]["C5"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    dataset = read(None, "t.xlsx")
    assert [(s.group, s.normal, s.report) for s in dataset.samples] == [("007", True, "One\nTwo")]
    assert dataset.omissions == [f"{tmp_path}/t.xlsx, sheet list, row 6: empty report"]


def test_a_merged_cell_is_in_each_of_its_rows(read, tmp_path):
    rows = [["Image", "Patient", "Report"], [None, None, "Findings", "Impression"]]
    rows += [["a.png", 7, "Clear.", "Well."], ["b.png"], ["c.png", None, "Edema."]]
    book = openpyxl.load_workbook(write_workbook(tmp_path / "t.xlsx", list=rows))
    for cells in ("A1:A2", "B1:B2", "C1:D1", "B3:B4", "C3:C4", "D3:D4", "C5:D5"):
        book["list"].merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    found = [(sample.group, sample.report) for sample in read(None, "t.xlsx").samples]
    assert found == [("7", "Clear. Well."), ("7", "Clear. Well."), ("c.png", "Edema.")]


def test_one_of_several_sheets_must_be_chosen(read, tmp_path):
    write_workbook(tmp_path / "t.xlsx", **{n: [["image", "report"], [n, "Clear."]] for n in "ab"})
    with pytest.raises(UserError, match="sheets a, b; choose"):
        read(None, "t.xlsx")
    assert [s.path.name for s in read(None, "t.xlsx", where={"sheet": "b"}).samples] == ["b.png"]


def test_columns_can_be_named(read):
    text = "Datei;image;환자 번호;Report\na.png;x;007;Clear.\n"
    columns = {"image": "datei", "patient": "환자번호", "findings": "Report"}
    [sample] = read(text, columns=columns).samples
    assert (sample.path.name, sample.group, sample.report) == ("a.png", "007", "Clear.")
    with pytest.raises(UserError, match=r"`columns.image`.*did you mean 'datei'"):
        read(text, columns=columns | {"image": "Date"})


def test_where_takes_text_numbers_and_truths(read):
    text = "image,report,Fold No,Signed\na.png,A,1.0,yes\nb.png,B,2,TRUE\nc.png,C,3,0\n"
    for where, kept in [
        ({"fold_no": (1, 3)}, "AC"),
        ({"signed": True}, "AB"),
        ({"report": "c"}, "C"),
    ]:
        assert "".join(sample.report for sample in read(text, where=where).samples) == kept
    assert "no image has `fold_no` '4'" in read(text, where={"fold_no": (1, 4)}).notes[0]
    with pytest.raises(UserError, match="did you mean 'signed'"):
        read(text, where={"sined": True})


def test_a_source_is_checked_and_survives_being_stored(tmp_path):
    source = {"path": "t.csv", "images": "scans", "where": {"a": [1, True, "b"]}}
    site = SiteData.parse({"train": source, "val": "v.csv"}, folder=tmp_path)
    assert SiteData.parse(site.dump()) == site
    assert site.dump()["val"] == {"path": str(tmp_path / "v.csv")}
    assert site.train.paths()["images"] == tmp_path / "scans"
    for key, value in {"encoding": "hex", "where": {"a": 1.5}, "columns": {"x": "y"}}.items():
        with pytest.raises(UserError, match=f"'train.{key}'"):
            SiteData.parse({"train": source | {key: value}})


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("Scans\\007.jpg", "scans/007.JPG"),
        ("007", "images/007.png"),
        ("흉부 사진.png", unicodedata.normalize("NFD", "흉부 사진.png")),
        ("1.2.840.5", "1.2.840.5.png"),
    ],
)
def test_an_image_is_found_however_its_name_was_written(read, tmp_path, written, stored):
    path = put(tmp_path / stored)
    put(path.with_name(f"._{path.name}"), "junk")
    assert read(f"image,report\n{written},Clear.").samples[0].path == path


def test_a_path_from_another_machine_is_found_under_images(read, tmp_path):
    path = put(tmp_path / "moved/2020/a.png")
    assert (
        read("image,report\nD:\\pacs\\2020\\a.png,x", images=path.parents[1]).samples[0].path
        == path
    )


def test_all_faults_are_listed_by_line_unless_strict(read, tmp_path):
    put(tmp_path / "b.jpg")
    good = '{"image": "a.png", "report": "x"}'
    lines = [good, good, "", good[:-1], good.replace("a.png", "b"), good.replace('"x"', '["x"]')]
    lines += [
        '{"image": "c.png", "report": "x", "patient": "1.23E+11"}',
        good.replace("x", "\\ud800"),
    ]
    dataset = read("\n".join(lines), "t.jsonl", strict=False)
    causes = [
        "4: not a whole",
        "5: 'b' may be",
        "6: 'report' holds",
        "7: a spreadsheet",
        "8: the rep",
    ]
    assert all(f"line {c}" in p for c, p in zip(causes, dataset.problems, strict=True))
    assert dataset.omissions == [
        f"{tmp_path}/t.jsonl, line 2: duplicate of {tmp_path}/t.jsonl, line 1"
    ]
    with pytest.raises(UserError, match="5 of 6 samples"):
        read(None, "t.jsonl")


def test_a_patient_is_one_group_wherever_the_table_knows_them(read):
    dataset = read("image,patient,study,report\na.png,7.0,s,x\nb.png,,s,x\nc.png,7,t,x")
    assert [sample.group for sample in dataset.samples] == ["7"] * 3


def test_a_report_cell_with_headings_is_cut_unless_wanted_whole(read):
    text = "image,report\na.png,History: Cough. Findings: Clear. Impression: Ok.\nb.png,Exam: Ok."
    assert [s.report for s in read(text).samples] == ["Clear. Ok.", "Exam: Ok."]
    assert re.search(
        r'in 1 of the entries, first at .*line 2; section = "whole"', read(text).notes[0]
    )
    assert read("image,report\na.png,Findings: Clear. Impression: Ok.").notes == []
    assert read(text, section="whole").samples[0].report.startswith("History: Cough.")
