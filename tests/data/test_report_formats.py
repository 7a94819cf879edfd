import csv
import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

from data.dataset import Source
from data.reports import read_reports, recognise
from data.reports.sections import cut, unwrapped
from fedsilo_core.errors import UserError
from server_app.experiment_file import load_experiment
from tests.support.dicoms import write_dicom
from tests.support.report_files import WRITERS, Study, put, random_studies, write_mimic, write_r2gen

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/captioning").glob("*.toml"))
STUDIES = [Study(n, "Clear.", "Normal.", ("LL", "PA")) for n in range(1, 13)]


def read(path, strict=True, **settings):
    return read_reports(Source(path=path, **settings), strict=strict)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", WRITERS)
def test_the_same_studies_read_back_equal_from_each_format(tmp_path, form, seed):
    studies = random_studies(seed)
    path = WRITERS[form](tmp_path, studies)
    assert recognise(Source(path=path)) == form.split()[0]
    for section in ("findings",) if form == "r2gen" else ("findings", "impression", None):
        texts = {
            s: getattr(s, section) if section else f"{s.findings} {s.impression}".strip()
            for s in studies
        }
        expected = [
            (str(s.patient), s.images()[0][0], t) for s, t in texts.items() if s.views and t
        ]
        dataset = read(path, section=section)
        found = [
            (s.group, re.search(r"\d+_IM-\d", s.path.name)[0], s.report) for s in dataset.samples
        ]
        assert sorted(found) == sorted(expected)
        assert not dataset.problems


@pytest.mark.parametrize("form", [form for form in WRITERS if form != "r2gen"])
def test_the_section_is_explicit_and_each_dropped_study_is_counted_and_named(tmp_path, form):
    sections = [("Both", "Parts."), ("Findings only.", ""), ("", "Impression only."), ("", "")]
    path = WRITERS[form](tmp_path, [Study(n, *s, ("PA",)) for n, s in enumerate(sections, 1)])
    for section, reports in {
        None: ["Both. Parts.", "Findings only.", "Impression only."],
        "findings": ["Both", "Findings only."],
        "impression": ["Parts.", "Impression only."],
    }.items():
        dataset = read(path, section=section)
        assert [sample.report for sample in dataset.samples] == reports
        assert dataset.counts["dropped_no_text"] == len(dataset.omissions) == 4 - len(reports)
        assert re.search(r"(line [45]|row 5|4.xml|s5003.txt): empty report", dataset.omissions[-1])


@pytest.mark.parametrize(
    ("report", "findings", "impression"),
    [
        ("HISTORY: Cough. FINDINGS: Clear. IMPRESSION: Normal.", "Clear.", "Normal."),
        ("COMPARISON: None FINDINGS: Clear", "Clear", ""),
        ("Findings:\nLUNGS: Clear.\nCHEST WALL: Intact.", "LUNGS: Clear. CHEST WALL: Intact.", ""),
        ("FINDINGS\nClear.\nIMPRESSION\nNormal.\nNOTIFICATION: Paged.", "Clear.", "Normal."),
        ("HISTORY: Cough\nand fever.\n\nPA AND LATERAL CHEST: Clear.", "Clear.", ""),
        ("CHEST FILM\n\nCOMPARISON: None.\n\nClear.\n\nCONCLUSION: Well.", "Clear.", "Well."),
        ("IMPRESSION: No acute findings: stable.", "", "No acute findings: stable."),
        ("INDICATION: Pneumonia?", "", ""),
        ("FINDINGS: PA.\n\nCOMPARISON: None.\n\nEdema.\nIMPRESSION: Ill.", "PA.\nEdema.", "Ill."),
        ("Findings\nNo new\nfindings\nImpression\nWell.", "No new findings", "Well."),
        ("Findings:Clear.Impression:Well.", "Clear.", "Well."),
    ],
)
def test_a_report_is_cut_at_its_headings(report, findings, impression):
    assert [unwrapped(part) for part in cut(report)] == [findings, impression]


def test_mimic_has_views_and_splits_from_its_tables(tmp_path):
    dataset = read(write_mimic(tmp_path, STUDIES), where={"split": "validate"})
    assert [s.path.stem for s in dataset.samples] == [f"{n}_IM-1" for n in (10, 12, 2, 4, 6, 8)]
    assert (dataset.counts["dropped_not_frontal"], dataset.counts["filtered_out"]) == (6, 12)
    assert "all of the splits train, validate are read" in read(tmp_path).notes[-1]
    assert read(tmp_path / "files/p10").counts == read(tmp_path).counts
    assert "Cough" in read(tmp_path, section="whole").samples[0].report
    with pytest.raises(UserError, match="`split` 'val', only: train, validate"):
        read(tmp_path, where={"split": "val"})


def test_mimic_names_what_is_missing(tmp_path):
    write_mimic(tmp_path, STUDIES)
    (tmp_path / "files/p10/p1/s5000/1_IM-1.png").unlink()
    [problem] = read(tmp_path).problems
    assert re.search(r"s5000.txt: .*1_IM-1.png: the image is missing", problem)
    (tmp_path / "mimic-cxr-2.0.0-metadata.csv.gz").unlink()
    assert "first image as frontal in 12 studies; to choose by view" in read(tmp_path).notes[1]


def test_links_in_a_circle_do_not_hold_mimic_up(tmp_path):
    write_mimic(tmp_path, STUDIES)
    for name in ("again", "latest"):
        (tmp_path / "files" / name).symlink_to(tmp_path / "files")
    assert len(read(tmp_path).samples) == len(STUDIES)


def test_mimics_images_and_reports_may_lie_apart(tmp_path):
    reports = write_mimic(tmp_path / "reports", STUDIES)
    shutil.copytree(reports, tmp_path / "jpg", ignore=shutil.ignore_patterns("*.txt"))
    samples = read(reports, images=tmp_path / "jpg").samples
    assert [s.path.is_relative_to(tmp_path / "jpg") for s in samples] == [True] * 12
    with pytest.raises(UserError, match="holds no reports"):
        read(tmp_path / "jpg")


def test_mimics_dicom_files_give_their_own_view_and_tell_no_other_tag(tmp_path):
    put(tmp_path / "files/p10/p1/s1.txt", "FINDINGS: Clear.")
    for name, view in {"a": "LL", "b": "AP"}.items():
        path = put(tmp_path / f"files/p10/p1/s1/{name}.dcm")
        write_dicom(path, np.eye(8, dtype="u1"), ViewPosition=view, SpecificCharacterSet="GB18030")
        path.write_bytes(path.read_bytes().replace(b"GB18030 ", b"Roe^Jane"))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert [sample.path.name for sample in read(tmp_path).samples] == ["b.dcm"]
    assert not warned


def test_a_damaged_report_is_skipped_and_named_even_under_a_filter(tmp_path):
    WRITERS["open-i"](tmp_path, STUDIES)
    bad = put(tmp_path / "ecgen-radiology/5.xml", "<eCitation>\n<uId>")
    for where in ({}, {"mesh": ""}):
        [problem] = read(tmp_path, where=where).problems
        assert problem.startswith(f"{bad}, line 2: not valid XML")


@pytest.mark.parametrize("form", ["open-i", "r2gen", "indiana-csv", "mimic-cxr"])
def test_a_collection_in_utf_16_is_told_of_the_setting(tmp_path, form):
    WRITERS[form](tmp_path, STUDIES)
    for path in tmp_path.rglob("*"):
        if path.suffix in (".xml", ".json", ".csv", ".txt"):
            path.write_bytes(path.read_bytes().decode().encode("utf-16"))
        elif path.suffix == ".gz":
            path.unlink()
    with pytest.raises(UserError, match="`encoding`"):
        read(tmp_path)
    assert len(read(tmp_path, encoding="utf-16").samples) == 12


def test_annotations_of_boxes_are_not_claimed(tmp_path):
    for name, text in {
        "coco/a.json": '{"images": [{"file_name": "a.jpg"}], "annotations": []}',
        "bdd/annotation.json": '[{"name": "a.jpg", "labels": []}]',
        "voc/a.xml": "<annotation><filename>a.jpg</filename></annotation>",
    }.items():
        path = put(tmp_path / name, text)
        assert recognise(Source(path=path)) is recognise(Source(path=path.parent)) is None


def test_each_example_resolves_on_data_laid_out_as_downloaded(tmp_path):
    write_r2gen(tmp_path / "data/iu_xray", STUDIES)
    assert len(EXAMPLES) > 2
    for example in EXAMPLES:
        experiment = load_experiment(shutil.copy(example, tmp_path), {}, tmp_path / "run")
        assert list(experiment.sites) == ["site-1", "site-2"]
        tested = read_reports(experiment.target.test).samples
        assert [sample.group for sample in tested] == ["3", "6", "9", "12"]


def accounted_for(dataset):
    drops = sum(n for name, n in dataset.counts.items() if name.startswith("dropped"))
    return len(dataset.samples) + dataset.skipped + drops


def test_the_real_open_i_reports(real_data):
    folder = real_data / "data/formats/open-i"
    texts = [path.read_text("utf-8") for path in folder.glob("ecgen-radiology/*.xml")]
    dataset = read(folder, strict=False)
    assert accounted_for(dataset) == sum(max(text.count("<parentImage"), 1) for text in texts)
    present = {path.name.split("_")[0][3:] for path in folder.glob("NLMCXR_png/*")}
    assert {sample.group for sample in dataset.samples} == present
    assert len(dataset.samples) + dataset.skipped == len(texts) - 2 == 19
    omitted = [omission.rpartition("/")[2] for omission in dataset.omissions]
    assert omitted == ["16.xml: empty report", "156.xml: names no image"]
    assert read(folder / "ecgen-radiology", strict=False).counts == dataset.counts


def test_the_real_indiana_tables_agree_with_open_is_archive(real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("data.reports.rule.image_size", lambda path: (1, 1))  # most are not here
    folder = real_data / "data/formats/indiana-csv"
    reports, images = (
        list(csv.DictReader((folder / f"indiana_{name}.csv").read_text("utf-8").splitlines(True)))
        for name in ("reports", "projections")
    )
    written = {row["uid"] for row in reports if row["findings"] or row["impression"]}
    frontal = [row for row in images if row["projection"] == "Frontal" and row["uid"] in written]
    tables = read(folder)
    assert [s.path.name for s in tables.samples] == [row["filename"] for row in frontal]
    assert accounted_for(tables) == len(images) == 7466
    assert len(tables.omissions) == len(reports) - len(written)
    assert sum(sample.path.exists() for sample in tables.samples) == 1

    shutil.copy(real_data / "data/formats/open-i/NLMCXR_reports.tgz", tmp_path)
    shutil.copy(folder / "indiana_projections.csv", tmp_path)
    archive = read(tmp_path)
    assert accounted_for(archive) == 7470 + 3955 - len(reports)
    from_tables = {(s.group, s.report, s.normal) for s in tables.samples}
    assert from_tables <= {(s.group, s.report, s.normal) for s in archive.samples}


def test_the_real_r2gen_excerpt(real_data, monkeypatch):
    path = real_data / "data/formats/r2gen/annotation.json"
    assert read(path, strict=False).skipped == 72  # it comes without images
    monkeypatch.setattr("data.reports.rule.image_size", lambda path: (1, 1))
    for split, entries in json.loads(path.read_text("utf-8")).items():
        assert [(s.path, s.report) for s in read(path.parent, where={"split": split}).samples] == [
            (path.parent / e["image_path"][0], " ".join(e["report"].split())) for e in entries
        ]
