"""The reader's pixels agree with the labels, and are the same in training and in prediction."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from data.boxes.formats import read_boxes
from data.dataset import Sample, Source
from data.images import read_image
from models.registry import make_task
from models.task import TaskSpec
from tests.support.dicoms import write_dicom


@pytest.mark.parametrize("stated", [(40, 100), (100, 40)])
def test_a_turned_photos_box_covers_its_mark_or_the_size_is_reported(tmp_path, stated):
    image = Image.new("L", (100, 40))
    image.paste(255, (0, 0, 24, 16))
    image.getexif()[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=image.getexif())
    document = {
        "images": [{"id": 0, "file_name": "a.jpg", "width": stated[0], "height": stated[1]}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 0, "bbox": [24, 0, 16, 24]}],
        "categories": [{"id": 0, "name": "mark"}],
    }
    (tmp_path / "a.json").write_text(json.dumps(document))

    dataset = read_boxes(Source(path=tmp_path / "a.json"), ["mark"], {}, strict=False)

    if stated == (100, 40):
        assert (dataset.samples, dataset.skipped) == ([], 1)
        assert "40x100 when upright" in dataset.problems[0]
    else:
        x1, y1, x2, y2 = dataset.samples[0].boxes[0].astype(int)
        marked = read_image(tmp_path / "a.jpg")[0] > 127
        assert marked[y1:y2, x1:x2].sum() == marked.sum() == 16 * 24


def test_training_on_a_dicom_and_predicting_on_its_png_see_the_same_pixels(tmp_path, monkeypatch):
    scan = np.tile(np.linspace(0, 2000, 100).astype(np.uint16), (60, 1))
    scan[:15, :20] = 4095
    write_dicom(tmp_path / "IM1", scan, bits=12, PatientOrientation=["R", "F"])
    Image.fromarray(scan).save(tmp_path / "a.png")
    task, predicted_from = make_task(TaskSpec(task="captioning")), []
    monkeypatch.setattr(task, "_write", lambda _, images, __: predicted_from.extend(images) or [])
    model = torch.nn.Module()
    model.site_bank = None

    [trained_on] = task.images.load([Sample(tmp_path / "IM1", "")])
    list(task.predict(model, [read_image(tmp_path / "a.png")]))

    assert trained_on.equal(predicted_from[0])
    assert trained_on[0, 0, 0] == 255 > trained_on[0, 0, -1] > trained_on[0, -1, 0]
