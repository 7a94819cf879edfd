import re

import pytest
import torch

import fedsilo
from server_app.report import features
from server_app.report.records import RunRecord
from server_app.report.samples import exported_model
from server_app.run_folder import RunFolder


@pytest.mark.parametrize(("task", "images"), [("detection", 13), ("captioning", 10)])
def test_the_report_shows_features_before_and_after(task, images, request, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "FEWEST_IMAGES", 5)
    settings = {"rounds": 1, "local-steps": 1, "seed": 3, "training.learning-rate": 1e-12}
    fedsilo.run(request.getfixturevalue(f"{task}_experiment"), tmp_path, settings, in_process=True)
    page = (tmp_path / "report.html").read_text()
    scatters = re.findall(r'class="scatter">\s*<figcaption>(.*?)<.*?(<svg.*?</svg>)', page, re.S)
    assert [title for title, _ in scatters] == [
        f"{when} training, by {what}"
        for what in ("finding or class", "site")
        for when in ("Before", "After")
    ]
    assert [svg.count("<circle") for _, svg in scatters] == [images] * 4

    folder = RunFolder(tmp_path)
    run = RunRecord.read(folder, folder.read_experiment())
    own, hardly_trained = exported_model(run)
    rebuilt = features.initial_model(run, own)
    torch.testing.assert_close(list(rebuilt.parameters()), list(hardly_trained.parameters()))

    def titles(**changes):
        record = RunRecord.read(folder, run.experiment.model_copy(update=changes))
        return [block.title for block in features.feature_section(record).blocks]

    monkeypatch.setattr(features, "FEWEST_IMAGES", 3)
    assert not titles(report=run.experiment.report.model_copy(update={"samples": 0}))
    assert not titles(sites={}, deployed_sites=dict.fromkeys(run.experiment.sites, "key"))
    assert not any("by site" in title for title in titles(sites={}))  # the target alone
