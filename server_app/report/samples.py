"""Pictures of the exported model's predictions, drawn from local files after a simulated run."""

import base64
import io
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from client_app.silo import SiloReader
from data.images import read_image
from data.target import read_target
from fedsilo_core.files import read_json, write_json
from fedsilo_core.hardware import choose_device
from models.saved import open_model
from models.task import Task
from server_app.experiment import TARGET, Experiment
from server_app.report.page import Picture
from server_app.report.records import RunRecord

_MOST_PLACES = 4
_LARGEST = (640, 960)


def draw_samples(run: RunRecord) -> None:
    """Stored, so that a comparison's report need not load the model again."""
    pictures, count = [], run.experiment.report.samples
    if count and run.summary:
        task, model = exported_model(run)
        for place, samples in itertools.islice(places(run.experiment, task), _MOST_PLACES):
            evenly = samples[:: max(len(samples) // count, 1)][:count]
            images = [read_image(sample.path) for sample in evenly]
            with torch.no_grad():
                predictions = list(task.predict(model, images))
            for image, prediction in zip(images, predictions, strict=True):
                picture, file = task.draw(image, prediction), io.BytesIO()
                picture.thumbnail(_LARGEST)
                picture.save(file, "JPEG", quality=80)
                pictures.append([place, base64.b64encode(file.getvalue()).decode()])
    write_json(run.folder.samples_file, pictures)


def exported_model(run: RunRecord) -> tuple[Task, nn.Module]:
    with torch.random.fork_rng(devices=[]):  # building a model draws weights
        task, model = open_model(run.folder.model)
    return task, model.to(choose_device(run.experiment.resources.device))


def stored_samples(run: RunRecord) -> list[Picture]:
    path = run.folder.samples_file
    if not (run.summary and run.experiment.report.samples and path.exists()):
        return []
    return [Picture(*entry) for entry in read_json(path)]


def places(experiment: Experiment, task: Task) -> Iterator[tuple[str, list[Any]]]:
    """The images that no site trained on with labels: the target's, then each site's."""
    target, reader = experiment.target, SiloReader(task)
    if target.test:
        yield TARGET, task.read(target.test, target.rename).samples
    elif target.unlabelled:
        yield TARGET, read_target(target.unlabelled).samples
    for name, data in experiment.sites.items():
        if val := reader.silo(name, data).val:
            yield name, val.samples
