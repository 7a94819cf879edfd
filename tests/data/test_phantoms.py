import itertools

import numpy as np
import pytest
from PIL import Image

from data.dataset import Source
from data.images import read_unlabelled
from data.reports import read_reports
from data.synthetic.chest import SIDE, Finding, draw_phantom
from data.synthetic.phantoms import HOSPITALS, SITES, studies, write_phantoms
from data.synthetic.wording import NAMES
from models.captioner.text.labeller import is_normal, label

TABLES = [*itertools.product(SITES, ("train", "val")), ("target", "test")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantoms(folder)
    return folder


@pytest.fixture(scope="module")
def tables(folder):
    return {(h, s): read_reports(Source(path=folder / h / f"{s}.csv")).samples for h, s in TABLES}


def test_every_split_is_written_and_no_patient_is_in_two(folder, tables):
    assert [len(samples) for samples in tables.values()] == [300, 60] * 3 + [100]
    assert len(read_unlabelled(folder / "target/unlabelled").samples) == 100
    patients = [{sample.group for sample in samples} for samples in tables.values()]
    assert sum(map(len, patients)) == len(set().union(*patients)) < 1180


def test_the_labeller_recovers_exactly_what_was_drawn(tables):
    for (hospital, split), samples in tables.items():
        for sample, study in zip(samples, studies(hospital, split, len(samples)), strict=True):
            assert label(sample.report) == {finding.name for finding in study.findings}
            assert sample.normal == is_normal(sample.report) == (not study.findings)
            assert all(f.side in sample.report for f in study.findings if f.side)


def test_an_image_can_be_drawn_again_from_its_study(tables):
    scanner = HOSPITALS["target"].scanner
    for sample, study in zip(tables["target", "test"], studies("target", "test", 5), strict=False):
        again = draw_phantom(study.findings, scanner, patient=study.patient, visit=study.visit)
        assert np.array_equal(np.asarray(Image.open(sample.path)), again.pixels)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_finding_shows_in_its_box_with_its_side_and_size(name, side):
    healthy = draw_phantom([]).pixels.astype(int)
    areas = []
    for size in ("small", "large"):
        finding = Finding(name, None if name == "cardiomegaly" else side, size)
        phantom = draw_phantom([finding])
        changed = np.abs(phantom.pixels - healthy) > 45
        x1, y1, x2, y2 = phantom.boxes[finding]
        assert changed[y1:y2, x1:x2].sum() == changed.sum() > 40
        assert ((x1 + x2) / 2 > SIDE / 2) == (finding.side != "right")
        areas.append(changed.sum())
    assert areas[1] > 1.3 * areas[0]
