import csv

import pytest
import torch
from PIL import Image

from data.dataset import SiteData
from data.synthetic.chest import Finding, draw_phantom
from models.captioner.settings import PRESETS
from models.captioner.task import TOKENIZER, Captioning
from models.captioner.text.tokenizer import default_tokenizer
from models.task import TaskSpec

STUDIES = [
    ((), "Normal chest radiograph."),
    ((Finding("effusion", "left", "large"),), "There is a large left pleural effusion."),
    ((Finding("effusion", "right", "large"),), "There is a large right pleural effusion."),
    ((Finding("cardiomegaly", None, "large"),), "The heart is enlarged. No nodule is seen."),
    ((), "No acute cardiopulmonary abnormality."),
    ((), "Normal chest radiograph."),
]


@pytest.fixture(scope="session")
def make_captioning():
    """Makes a task that is smaller still than `tiny`, and seeds PyTorch."""
    assets = {TOKENIZER: default_tokenizer()}

    def make(model=(), training=()):
        torch.manual_seed(0)
        smaller = {"image-size": 32, "width": 32, "layers": 2, "max-tokens": 16}
        model = PRESETS["tiny"]["model"] | smaller | dict(model)
        training = PRESETS["tiny"]["training"] | dict(training)
        return Captioning(
            TaskSpec(task="captioning", model=model, training=training, assets=assets)
        )

    return make


@pytest.fixture(scope="session")
def clinic(tmp_path_factory):
    """A site with six phantoms, three of them normal by their reports alone."""
    folder = tmp_path_factory.mktemp("clinic")
    rows = [("image", "report")]
    for number, (findings, report) in enumerate(STUDIES):
        pixels = draw_phantom(findings, patient=str(number)).pixels
        Image.fromarray(pixels).save(folder / f"{number}.png")
        rows.append((f"{number}.png", report))
    with (folder / "reports.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return SiteData.parse({"train": "reports.csv", "val": "reports.csv"}, folder=folder)
