"""The reader's pixels are the same in training and in prediction."""

import numpy as np
import torch
from PIL import Image

from data.dataset import Sample
from data.images import read_image
from models.registry import make_task
from models.task import TaskSpec
from tests.support.dicoms import write_dicom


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
