import pytest

from data.dataset import Sample, Source
from data.target import read_target
from fedsilo_core.errors import UserError
from tests.support.box_formats import Box, Scene, write_bdd_det_20
from tests.support.report_files import put


def test_where_chooses_the_images_and_no_label_is_kept(tmp_path):
    scenes = [
        Scene(time, [Box("car", (1, 1, 9, 9))], attributes={"timeofday": time})
        for time in ("daytime", "night")
    ]
    where = {"timeofday": ("daytime", "dusk")}
    target = read_target(Source(path=write_bdd_det_20(tmp_path, scenes), where=where))
    assert [(type(s), s.path.stem, s.attributes) for s in target.samples] == [
        (Sample, "daytime", {})
    ]
    assert target.counts == {"images": 1}
    assert "no image has `timeofday` 'dusk'" in target.notes[0]


def test_a_table_tells_what_it_left_out(tmp_path):
    put(tmp_path / "a.png")
    table = put(tmp_path / "t.csv", "image,view,report\na.png,PA,Clear.\nb.png,LL,Clear.")
    target = read_target(Source(path=table))
    assert [(type(s), s.path.name) for s in target.samples] == [(Sample, "a.png")]
    assert "not frontal" in target.notes[0]


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(UserError, match=r"none\.json does not exist"):
        read_target(Source(path=tmp_path / "none.json"))
