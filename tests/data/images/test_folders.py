import unicodedata

import numpy as np
import pytest
from PIL import Image

from data.images import find_images, read_unlabelled
from data.images.folders import MAX_FOLDER_DEPTH
from fedsilo_core.errors import UserError
from tests.support.dicoms import write_dicom


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 3)).save(folder / name, "PNG")


def found(folder):
    names = (path.relative_to(folder).as_posix() for path in find_images(folder))
    return [unicodedata.normalize("NFC", name) for name in names]


def test_a_folder_as_people_keep_it_gives_just_its_images(tmp_path):
    images = ["A.JPG", "b c.jpeg", "scans/007.Png", "흉부.tif"]
    write(tmp_path, *images, "._A.JPG", ".DS_Store", ".cache/a.png", "Thumbs.db")
    write(tmp_path, "__MACOSX/a.png", "@eaDir/A.JPG/thumb.jpg", "$RECYCLE.BIN/a.png")
    (tmp_path / "LICENSE").write_text("text")
    assert found(tmp_path) == images
    assert read_unlabelled(tmp_path).problems == []


def test_dicom_files_need_no_extension(tmp_path):
    images = ["1.2.840.5", "IM0001", "a.DCM"]
    for name in [*images, "DICOMDIR"]:
        write_dicom(tmp_path / name, np.zeros((3, 4), np.uint8))
    assert found(tmp_path) == images


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_the_order_is_the_same_in_either_unicode_form(tmp_path, form):
    names = ["f.png", "é.png", "中.png", "가.png"]
    write(tmp_path, *(unicodedata.normalize(form, name) for name in names))
    assert found(tmp_path) == names


def test_links_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "site/a.png", "disk/b.png")
    (tmp_path / "site/more").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/back").symlink_to(tmp_path / "site")
    assert found(tmp_path / "site") == ["a.png", "more/b.png"]


def test_endless_nesting_is_refused(tmp_path):
    write(tmp_path, "a/" * (MAX_FOLDER_DEPTH + 1) + "a.png")
    assert len(find_images(tmp_path / "a")) == 1
    with pytest.raises(UserError, match="deeper than the limit of 32"):
        find_images(tmp_path)


def test_a_few_bad_images_are_skipped_and_more_are_refused(tmp_path):
    write(tmp_path, *(f"{n}.png" for n in range(9)))
    (tmp_path / "empty.png").touch()
    assert read_unlabelled(tmp_path).counts == {"images": 9}
    (tmp_path / "link.png").symlink_to("nowhere")
    with pytest.raises(UserError, match="2 of 11"):
        read_unlabelled(tmp_path)
    assert len(read_unlabelled(tmp_path, strict=False).problems) == 2
