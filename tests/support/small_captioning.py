"""A captioning experiment that takes a second or two, on a few synthetic phantoms."""

from unittest import mock

import tomli_w

from data.synthetic import phantoms
from models.captioner.task import Captioning
from server_app.experiment import merged


def write_captioning_experiment(folder, train=8, val=2):
    splits = {"train": train, "val": val}
    with mock.patch.multiple(phantoms, _SITE_SPLITS=splits, _TARGET_IMAGES=4):
        phantoms.write_phantoms(folder / "phantoms")
    quick = {"task": "captioning", "rounds": 2, "local-steps": 2, "batch-size": 2}
    quick["model"] = {"image-size": 32, "width": 32, "max-tokens": 6, "beams": 1}
    quick["resources"] = {"cpus-per-client": 1, "device": "cpu"}
    path = folder / "captioning.toml"
    path.write_text(tomli_w.dumps(merged(Captioning.demo(folder / "phantoms"), quick)))
    return path
