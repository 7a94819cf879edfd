"""Detection as the federation sees it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from data.augment import resize
from data.boxes.formats import read_boxes
from data.boxes.index import BoxSample, class_key
from data.dataset import Dataset, Source
from data.images import ImageStore
from data.synthetic import scenes
from fedsilo_core.errors import UserError
from models.detector import views
from models.detector.boxes import PADDING
from models.detector.distillation import ensemble_divergence
from models.detector.drawing import draw_detections
from models.detector.evidence import DetectionEvidence
from models.detector.learner import PROBABILISTIC, UNBIASED, DetectorLearner
from models.detector.network import Detector
from models.detector.permutable import HIDDEN_LAYERS
from models.detector.scores import Found, score_detections
from models.detector.settings import PRESETS, DetectorSettings, DetectorTraining
from models.optional import HiddenLayer
from models.stems import Stems
from models.task import Learner, Prediction, Scores, Task, TaskSpec, device_of

_PIXELS_A_PASS = {"cpu": 600_000, "cuda": 12_000_000}  # a CPU is fastest within its cache
_IMAGES_A_LOAD = 32


class Detection(Task):
    Model = DetectorSettings
    Training = DetectorTraining
    presets = PRESETS
    adaptations = ("none", UNBIASED, PROBABILISTIC)
    headline = "ap50"
    weighting = "equal"
    training: DetectorTraining

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec
        self.settings = DetectorSettings.parse(spec.model, "model")
        self.training = DetectorTraining.parse(spec.training, "training")
        # Not a method: that cycle would keep the images in memory long after the run.
        self._resize = partial(_resized, self.settings)
        self.images = ImageStore(self._resize)
        self._stems = Stems()
        if not spec.classes:
            raise UserError('detection needs the setting `classes`, such as classes = ["car"]')
        if len(set(map(class_key, spec.classes))) < len(spec.classes):
            raise UserError(f"`classes` names a class twice: {', '.join(spec.classes)}")
        if self.settings.adapt_anchors and spec.adaptation != PROBABILISTIC:
            raise UserError(f"`model.adapt-anchors` needs the adaptation '{PROBABILISTIC}'")

    @staticmethod
    def demo(folder: Path) -> dict[str, Any]:
        sites = {
            name: {split: str(folder / name / f"{split}.json") for split in ("train", "val")}
            for name in scenes.CAMERAS
        }
        target = {"unlabelled": folder / "target/unlabelled", "test": folder / "target/test.json"}
        return {
            "preset": "tiny",
            "classes": list(scenes.CLASSES),
            "sites": sites,
            "target": {key: str(path) for key, path in target.items()},
        }

    @staticmethod
    def write_demo(folder: Path) -> None:
        scenes.write_scenes(folder)

    def build(self, *, initial: bool = False) -> Detector:
        return Detector(self.settings, len(self.spec.classes), initial=initial)

    def read(self, source: Source, rename: Mapping[str, str]) -> Dataset[BoxSample]:
        return read_boxes(source, self.spec.classes, rename)

    def check_counts(self, counts: Mapping[str, int]) -> None:
        if unseen := [name for name in self.spec.classes if not counts.get(f"boxes/{name}")]:
            raise UserError(
                f"no site has a training box of the class '{unseen[0]}'; correct `classes`, or "
                "map a site's own name with `rename`"
            )

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        detector, training = cast(Detector, model), self.training
        heads = (detector.pyramid, detector.proposal_head, detector.region_head)
        groups: list[tuple[Iterable[nn.Module], dict[str, float]]] = [
            (heads, {}),
            ([detector.backbone], {"lr": training.learning_rate * training.backbone_rate}),
            # Weight decay alone would shrink the anchors, and pass for adaptation.
            ([detector.anchors], {"weight_decay": 0.0}),
        ]
        return [
            {"params": trained, **options}
            for parts, options in groups
            if (trained := [p for part in parts for p in part.parameters() if p.requires_grad])
        ]

    def learner(self, model: nn.Module, train: Dataset[Any]) -> Learner:
        training = self.training.model_copy(update={"window": self._window_for(train.samples)})
        return DetectorLearner(cast(Detector, model), training, self.spec.adaptation)

    def features(self, model: nn.Module, images: list[Tensor]) -> Tensor:
        detector = cast(Detector, model)
        canvas = views.paint(detector, [views.plain(detector, image) for image in images])
        return detector.pool(detector.maps(canvas)[0], canvas.sizes)

    def distillation_loss(
        self, student: nn.Module, teachers: Sequence[nn.Module], images: list[Tensor]
    ) -> Tensor:
        ensemble = cast(Sequence[Detector], teachers)
        regions = self.training.regions_sampled
        return ensemble_divergence(cast(Detector, student), ensemble, images, regions)

    def evidence(self, model: nn.Module) -> DetectionEvidence:
        return DetectionEvidence(cast(Detector, model), self.spec.classes, self._resize)

    def hidden_layers(self) -> Sequence[HiddenLayer]:
        return HIDDEN_LAYERS

    def evaluate(self, model: nn.Module, samples: Sequence[Any], *, final: bool = False) -> Scores:
        starts = range(0, len(samples), _IMAGES_A_LOAD)
        loads = (self.images.load(samples[start : start + _IMAGES_A_LOAD]) for start in starts)
        sizes = ((sample.width, sample.height) for sample in samples)
        found = self._detect(model, zip(itertools.chain.from_iterable(loads), sizes, strict=True))
        with self._stems.serving(cast(Detector, model).backbone, again=not final):
            return score_detections(list(found), samples, self.spec.classes)

    def predict(self, model: nn.Module, images: Iterable[Tensor]) -> Iterator[Prediction]:
        resized = ((self._resize(image), (image.shape[2], image.shape[1])) for image in images)
        for found in self._detect(model, resized):
            boxes = found.boxes.astype(float).round(2).tolist()
            rows = zip(found.labels.tolist(), found.scores.tolist(), boxes, strict=True)
            yield {
                "detections": [
                    {"label": self.spec.classes[label], "score": round(score, 6), "box": box}
                    for label, score, box in rows
                ]
            }

    def draw(self, image: Tensor, prediction: Prediction) -> Any:
        return draw_detections(image, prediction, self.spec.classes)

    def _window_for(self, samples: Sequence[BoxSample]) -> tuple[int, ...]:
        """Grown to hold each class's median box, which training would otherwise never see whole."""
        if not any(window := self.training.window) or not samples:
            return window
        boxes = np.concatenate([s.boxes * self.settings.scale(s.width, s.height) for s in samples])
        counted = ~np.concatenate([sample.crowd for sample in samples])
        labels = np.concatenate([sample.labels for sample in samples])[counted]
        sizes = (boxes[counted, 2:] - boxes[counted, :2]) * self.training.zoom[1]
        medians = [np.median(sizes[labels == label], 0) for label in np.unique(labels)]
        grown = np.max([np.array(window), *medians], 0)
        return tuple(np.where(window, np.ceil(grown), 0).astype(int).tolist())

    def _detect(
        self, model: nn.Module, images: Iterable[tuple[Tensor, tuple[int, int]]]
    ) -> Iterator[Found]:
        """Resized images with their first width and height → detections in those pixels.

        Only images of one shape share a pass, so no result depends on its neighbours' padding.
        """
        detector = cast(Detector, model).eval()
        budget = _PIXELS_A_PASS[device_of(model).type]
        for (_, height, width), alike in itertools.groupby(images, lambda pair: pair[0].shape):
            count = min(max(budget // (height * width), 1), self.training.micro_batch or budget)
            while batch := list(itertools.islice(alike, count)):
                canvas = views.paint(detector, [views.plain(detector, im) for im, _ in batch])
                boxes, labels, scores = (t.cpu().numpy() for t in detector.detect(canvas)[:3])
                for row, (_, size) in enumerate(batch):
                    real = labels[row] != PADDING
                    scale = np.tile(np.divide(size, (width, height)), 2)
                    yield Found(boxes[row, real] * scale, labels[row, real], scores[row, real])


def _resized(settings: DetectorSettings, image: Tensor) -> Tensor:
    return resize(image, settings.scale(*image.shape[1:])).contiguous()


TASK = Detection
