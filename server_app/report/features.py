"""t-SNE (van der Maaten and Hinton 2008) of the encoder's features, before and after training.

Like the sample pictures it is made from local files after a simulated run, and only with them.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data.dataset import Sample
from fedsilo_core.hardware import autocast
from models.optional import Explains
from models.task import Task, device_of
from server_app.opening import seeded_model, task_with_assets
from server_app.report.charts import Line, Scatter
from server_app.report.page import Section
from server_app.report.records import RunRecord
from server_app.report.samples import exported_model, places
from server_app.report.sections import in_order

FEWEST_IMAGES, MOST_IMAGES = 40, 200
_PIXELS_ON_A_CPU = 3_000_000  # in all images together: a few seconds
_PIXELS_A_PASS = 300_000
_MOST_PLACES = 14  # as many as can be told apart
_NO_FINDING, _NO_LABELS = "none", "not labelled"


def feature_section(run: RunRecord) -> Section:
    # A coordinator has no image of any real site, so its picture would say nothing about them.
    is_wanted = run.experiment.report.samples and not run.experiment.deployed_sites
    return Section(
        "What the encoder tells apart",
        "Each dot is an image of the target or of a site's validation data, placed by t-SNE so "
        "that images with like features lie together. Training should gather the findings, and "
        "sites that stay apart still look different to the model. An image with several findings "
        "or classes takes the colour of its rarest. Distances between clusters mean nothing.",
        _scatters(run) if run.summary and is_wanted else [],
    )


def initial_model(run: RunRecord, task: Task) -> nn.Module:
    """Built again from the run's seed, since no checkpoint holds it."""
    untrained = task_with_assets(run.experiment.spec, task.spec.assets)
    with torch.random.fork_rng(devices=[]):
        return seeded_model(run.experiment, untrained, initial=True).eval()


def _scatters(run: RunRecord) -> list[Scatter]:
    task, trained = exported_model(run)
    device = device_of(trained)
    chosen = _in_turn(dict(itertools.islice(places(run.experiment, task), _MOST_PLACES)))
    if len(chosen) < FEWEST_IMAGES:
        return []
    if device.type == "cpu":
        pixels = task.images.load([chosen[0][1]])[0][0].numel()
        chosen = chosen[: max(_PIXELS_ON_A_CPU // pixels, FEWEST_IMAGES)]
    sites, samples = zip(*chosen, strict=True)
    images = task.images.load(samples)
    models = {"Before training": initial_model(run, task).to(device), "After training": trained}
    layouts = {when: _layout(_features(task, model, images)) for when, model in models.items()}
    colourings = {}
    if isinstance(task, Explains) and len(set(found := _findings(task, trained, samples))) > 1:
        colourings["finding or class"] = found, sorted(set(found))
    if len(set(sites)) > 1:  # they keep the colours that they have in the curves
        colourings["site"] = sites, in_order([*run.experiment.sites, *sites])
    return [
        Scatter(f"{when}, by {what}", _groups(layout, names, order))
        for what, (names, order) in colourings.items()
        for when, layout in layouts.items()
    ]


def _in_turn(samples: dict[str, list[Any]]) -> list[tuple[str, Any]]:
    """From each place in turn and in a fixed shuffle, so that any first few are a fair draw."""
    shuffled = (
        [(place, own[i]) for i in np.random.default_rng(0).permutation(len(own))[:MOST_IMAGES]]
        for place, own in samples.items()
    )
    pairs = [pair for turn in itertools.zip_longest(*shuffled) for pair in turn if pair]
    return pairs[:MOST_IMAGES]


def _features(task: Task, model: nn.Module, images: Sequence[Tensor]) -> np.ndarray:
    count = max(_PIXELS_A_PASS // images[0][0].numel(), 1)
    passes = (list(images[start : start + count]) for start in range(0, len(images), count))
    with torch.no_grad(), autocast(device_of(model), task.training.precision):
        return torch.cat([task.features(model, part) for part in passes]).float().cpu().numpy()


def _layout(features: np.ndarray) -> np.ndarray:
    from sklearn.manifold import TSNE  # takes a second

    centred = features - features.mean(0)
    method = TSNE(perplexity=min(len(features) / 6, 30), max_iter=500, random_state=0, n_jobs=1)
    return np.asarray(method.fit_transform(centred / (centred.std() or 1)), float)


def _findings(task: Explains, model: nn.Module, samples: Sequence[Any]) -> tuple[str, ...]:
    evidence = task.evidence(model)
    found = [
        [_NO_LABELS] if type(sample) is Sample else sorted(evidence.findings(sample))
        for sample in samples
    ]
    counts = Counter(name for names in found for name in names)
    return tuple(min(names, key=counts.__getitem__, default=_NO_FINDING) for names in found)


def _groups(layout: np.ndarray, names: Sequence[str], order: Sequence[str]) -> Iterator[Line]:
    for style, name in enumerate(order):
        points = [(x, y) for (x, y), own in zip(layout.tolist(), names, strict=True) if own == name]
        yield Line(name, points, style)
