import unicodedata

import pytest
from PIL import Image

from data.dataset import Source
from data.reports import read_reports, split_by_group
from fedsilo_core.errors import UserError

CLEAN = (
    "image,patient,normal,report\n"
    'scans/0.png,007,yes,"Clear lungs, normal heart."\n'
    "scans/1.png,7,no,흉수 있음.\n"
)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "scans").mkdir()
    for number in range(20):
        Image.new("L", (8, 8)).save(tmp_path / "scans" / f"{number}.png")

    def read(text):
        (tmp_path / "table.csv").write_bytes(text.encode())
        return read_reports(Source(path=tmp_path / "table.csv"))

    return read


def table(count, row="scans/{n}.png,Clear.", header="image,report"):
    return "".join([f"{header}\n", *(row.format(n=n, half=n // 2) + "\n" for n in range(count))])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("; ", ", ").replace('"', ""),
        CLEAN.replace(",", "\t").replace("\t ", ", "),
        CLEAN.replace("image,patient", " Image , PATIENT"),
        'sep=,\n"Chest export, image list",,,\n\n' + CLEAN,
        CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("yes", "TRUE").replace(",no,", ",0,"),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("image,patient", "image_path,patient_id"),
        CLEAN.replace("image,patient", "File Name,PatientID"),
        CLEAN.replace("patient", "subject_id"),
        CLEAN.replace("scans/1", "image,patient,normal,report\nscans/1"),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(read, tmp_path, text):
    assert [(s.path, s.group, s.normal, s.report) for s in read(text).samples] == [
        (tmp_path / "scans/0.png", "007", True, "Clear lungs, normal heart."),
        (tmp_path / "scans/1.png", "7", False, "흉수 있음."),
    ]


def test_sections_and_views_follow_the_rule_and_drops_are_counted(read):
    dataset = read(
        "image,study,view,report,findings,impression\n"
        "scans/0.png,a,PA,Whole.,Part.,Part.\n"
        "scans/1.png,a,A.P. supine,Whole.,,\n"
        "scans/2.png,a,Lateral,Whole.,,\n"
        "scans/3.png,b,,,No effusion,Cardiomegaly.\n"
        "scans/4.png,c,ＰＡ,,Only findings.,\n"
        "scans/5.png,,frontal,,N/A,Only impression.\n"
        "scans/6.png,e,frontal,,,\n"
        ",f,frontal,No image.,,\n"
        "scans/0.png,a,PA,Whole.,,\n"
    )
    assert [(s.group, s.report, s.normal) for s in dataset.samples] == [
        ("a", "Whole.", None),
        ("a", "Whole.", None),
        ("b", "No effusion. Cardiomegaly.", None),
        ("c", "Only findings.", None),
        ("scans/5.png", "Only impression.", None),
    ]
    drops = ("dropped_no_image", "dropped_no_text", "dropped_not_frontal", "dropped_repeated")
    kept = {"images": 5, "reports": 4, "patients": 4, "normal": 0, "dropped_unknown_view": 0}
    assert dataset.counts == kept | dict.fromkeys(drops, 1)
    assert len(dataset.notes) == 5
    assert not dataset.problems


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("scans/none.png,,Clear.", "missing"),
        ("scans/19.png,,Clear, and normal.", "more cells"),
        ("scans/19.png,maybe,Clear.", "'normal' is 'maybe'"),
        ("scans/0.png,,Effusion.", "an earlier row"),
    ],
)
def test_a_bad_row_is_skipped_and_named(read, row, problem):
    dataset = read(table(12, "scans/{n}.png,,Clear.", "image,normal,report") + row)
    assert len(dataset.samples) == 12
    assert "line 14" in dataset.problems[0]
    assert problem in dataset.problems[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("file,text\nscans/0.png,Clear.\n", "it has 'file, text'. Name yours"),
        ("image,patient\nscans/0.png,1\n", "needs a column 'report'"),
        ("image,report,Report\n", "2 columns named 'report'"),
        ("image,report\n", "holds no images"),
        ('image,report\nscans/0.png,"Open\nscans/1.png,Clear.\n', "line 2: a quoted cell"),
        ("image,view,report\nscans/0.png,LL,Clear.\n", "not frontal"),
        ("image,view,report\nscans/0.png,정면,Clear.\n", "line 2: 'view' is '정면'"),
        (table(3, "elsewhere/{n}.png,Clear."), "3 of 3 samples.*give their folder as `images`"),
    ],
)
def test_an_unusable_table_is_refused_with_its_cause(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize("view", ["", "N/A", "PA and lateral", "AP/LAT", "AP oblique"])
def test_a_view_that_may_not_be_frontal_gives_way_to_one_that_is(read, view):
    dataset = read(f"image,study,view,report\nscans/0.png,a,{view},Ok.\nscans/1.png,a,PA,Ok.")
    assert [sample.path.name for sample in dataset.samples] == ["1.png"]


def test_a_folder_or_another_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="is a folder"):
        read_reports(Source(path=tmp_path))
    with pytest.raises(UserError, match="unknown report format"):
        read_reports(Source(path=tmp_path / "a.json", format="coco"))


def test_a_split_keeps_patients_whole_whatever_the_order_of_rows(read):
    dataset = read(table(20, "scans/{n}.png,{half},Clear.", "image,patient,report") + ",1,Lost.")
    train, val = split_by_group(dataset, 0.2)
    assert not {s.group for s in train.samples} & {s.group for s in val.samples}
    names = ("images", "reports", "patients", "dropped_no_image")
    assert [train.counts[name] for name in names] == [16, 16, 8, 1]
    assert [val.counts[name] for name in names] == [4, 4, 2, 0]
    dataset.samples.reverse()
    assert split_by_group(dataset, 0.2)[1].samples == val.samples[::-1]


def test_a_split_leaves_neither_half_empty(read):
    for share in (0.01, 0.99):
        assert [len(half.samples) for half in split_by_group(read(table(2)), share)] == [1, 1]
    with pytest.raises(UserError, match="one patient"):
        split_by_group(read(table(1)), 0.2)


def test_real_case_notes_are_read_without_a_problem(real_data):
    datasets = [read_reports(Source(path=p)) for p in (real_data / "data/chest").glob("*/*.csv")]
    assert sum(d.counts["images"] for d in datasets) == 185
    assert sum(d.counts["dropped_not_frontal"] for d in datasets) == 31
    assert not any(d.problems for d in datasets)


def test_line_breaks_stay_in_a_report(read):
    [sample] = read('image,report\nscans/0.png,"No edema \r\n\r\n  Effusion"').samples
    assert sample.report == "No edema\nEffusion"


def test_a_columns_own_name_comes_before_its_other_spellings(read):
    header = "path,image,subject_id,study_id,ViewPosition,report"
    dataset = read(f"{header}\nx,scans/0.png,p,s,PA,Clear.\nx,scans/1.png,p,s,LL,Clear.")
    [sample] = dataset.samples
    assert (sample.group, sample.study, sample.attributes["subject_id"]) == ("p", "s", "p")


@pytest.mark.parametrize(
    ("column", "note"),
    [("PatientID", "of 4 patients"), ("study_id", "split by study"), ("ward", "split by image")],
)
def test_a_split_says_what_it_keeps_whole(read, column, note):
    dataset = read(table(8, "scans/{n}.png,{half},Clear.", f"image,{column},report"))
    assert note in split_by_group(dataset, 0.2)[0].notes[-1]
