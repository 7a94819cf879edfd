"""The captioning task."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from PIL import Image
from torch import Tensor, nn

from data.dataset import Dataset, SiteData, Source
from data.images import ImageStore
from data.reports import ReportSample, read_reports, split_by_group
from data.synthetic.phantoms import SITES, write_phantoms
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.hardware import autocast
from fedsilo_core.logs import log
from models.captioner.evidence import ReportEvidence
from models.captioner.learner import CaptionerLearner, distillation_loss
from models.captioner.network import PIXELS_AT_ONCE, Captioner, inference, pooled
from models.captioner.normals import NormalBank
from models.captioner.pictures import square, with_report
from models.captioner.prose import readable
from models.captioner.search import BeamSearch
from models.captioner.settings import PRESETS, CaptionerSettings, CaptionerTraining
from models.captioner.text.labeller import is_normal
from models.captioner.text.language import are_english
from models.captioner.text.scores import score_reports
from models.captioner.text.tokenizer import (
    ReportTokenizer,
    default_tokenizer,
    load_tokenizer,
    train_tokenizer,
)
from models.stems import Stems
from models.task import Learner, Prediction, Scores, Task, TaskSpec, Weighting, device_of

TOKENIZER = "tokenizer.json"
VALIDATION_SHARE = 0.15
SCORED_AT_ONCE = 128
PREDICTED_AT_ONCE = 16  # the caller may hold each at its full size until it is answered


class Captioning(Task):
    Model = CaptionerSettings
    Training = CaptionerTraining
    presets = PRESETS
    headline = "finding_f1"
    second_headline = "rouge_l"
    tallies: ClassVar[Mapping[str, Mapping[str, str]]] = {
        "Finding words": {"generated": "words_generated", "true": "words_true"}
    }
    weighting: ClassVar[Weighting] = "examples"
    has_final_scores = True

    training: CaptionerTraining

    def __init__(self, spec: TaskSpec) -> None:
        if spec.adaptation not in self.adaptations:
            raise UserError(
                unknown_name("captioning adaptation", spec.adaptation, self.adaptations)
            )
        self.spec = spec
        self.settings = CaptionerSettings.parse(spec.model, "model")
        self.training = CaptionerTraining.parse(spec.training, "training")
        self._resize = partial(square, size=self.settings.image_size)
        self.images = ImageStore(self._resize)
        self._stems = Stems()

    @staticmethod
    def demo(folder: Path) -> dict[str, Any]:
        return {
            "preset": "tiny",
            "sites": {
                site: {part: str(folder / site / f"{part}.csv") for part in ("train", "val")}
                for site in SITES
            },
            "target": {
                "unlabelled": str(folder / "target" / "unlabelled"),
                "test": str(folder / "target" / "test.csv"),
            },
        }

    @staticmethod
    def write_demo(folder: Path) -> None:
        write_phantoms(folder)

    def make_assets(self) -> dict[str, str]:
        settings = self.settings
        if settings.tokenizer:
            return {TOKENIZER: load_tokenizer(settings.tokenizer)}
        if settings.corpus:
            return {TOKENIZER: train_tokenizer(settings.corpus, settings.vocabulary_size)}
        return {TOKENIZER: default_tokenizer()}

    @cached_property
    def tokenizer(self) -> ReportTokenizer:
        if TOKENIZER not in self.spec.assets:
            raise UserError(f"this captioning model lacks its {TOKENIZER}")
        return ReportTokenizer(self.spec.assets[TOKENIZER])

    def build(self, *, initial: bool = False) -> Captioner:
        return Captioner(self.settings, self.tokenizer.size, initial=initial)

    def read(self, source: Source, rename: Mapping[str, str]) -> Dataset[ReportSample]:
        if rename:
            raise UserError("`rename` maps class names, and captioning has no classes")
        dataset = read_reports(source)
        dataset.samples = [
            replace(sample, normal=is_normal(sample.report)) if sample.normal is None else sample
            for sample in dataset.samples
        ]
        dataset.counts["normal"] = len(_normals(dataset))
        return dataset

    def read_site(self, site: SiteData) -> tuple[Dataset[ReportSample], Dataset[ReportSample]]:
        train = self.read(site.train, site.rename)
        if site.val:
            return train, self.read(site.val, site.rename)
        return split_by_group(train, VALIDATION_SHARE)

    def training_notes(self, train: Dataset[ReportSample]) -> list[str]:
        notes = []
        if self.settings.normals != "none" and not _normals(train):
            notes.append("no normal images: training on the stand-in bank")
        if cut := self._count_too_long(train):
            notes.append(
                f"{cut} of {len(train.samples)} reports are longer than model.max-tokens "
                f"({self.settings.max_tokens}): training reads only their start"
            )
        cures = ["model.finding-loss to 0"] * bool(self.settings.finding_loss)
        cures += ["training.finding-weight to 1"] * (self.training.finding_weight != 1)
        if cures and not are_english([sample.report for sample in train.samples]):
            notes.append(
                f"the labeller misreads reports that are not in English: set {' and '.join(cures)}"
            )
        return notes

    def _count_too_long(self, dataset: Dataset[ReportSample]) -> int:
        if TOKENIZER not in self.spec.assets:  # a site checks its data before it has the model
            return 0
        lengths = (len(self.tokenizer.encode(sample.report)) for sample in dataset.samples)
        return sum(length > self.settings.max_tokens for length in lengths)

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        backbone = set(_own(model).backbone.parameters())
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        rate = self.training.learning_rate * self.training.backbone_rate
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p not in backbone], "weight_decay": 0.0},
            {"params": [p for p in trained if p in backbone], "lr": rate},
        ]
        return [group for group in groups if group["params"]]

    def learner(self, model: nn.Module, train: Dataset[ReportSample]) -> Learner:
        normals, bank = _normals(train), None
        if normals and self.settings.normals != "none":
            if self.settings.normals == "one":
                normals = normals[:1]
            chosen = torch.randperm(len(normals))[: self.training.bank_size].tolist()
            with autocast(device_of(model), self.training.precision):
                bank = NormalBank(_own(model), self.images.load([normals[i] for i in chosen]))
        return CaptionerLearner(_own(model), self.tokenizer, self.training, bank)

    def features(self, model: nn.Module, images: list[Tensor]) -> Tensor:
        return pooled(_own(model).encode(_own(model).pixels(images)))

    def distillation_loss(
        self, student: nn.Module, teachers: Sequence[nn.Module], images: list[Tensor]
    ) -> Tensor:
        greedy = BeamSearch(self.tokenizer, 1, self.settings.max_tokens)
        return distillation_loss(_own(student), [_own(t) for t in teachers], images, greedy)

    def evaluate(
        self, model: nn.Module, samples: Sequence[ReportSample], *, final: bool = False
    ) -> Scores:
        """With the stand-in bank, so that the scores are those of the model that is shared."""
        model.eval()
        with self._stems.serving(_own(model).backbone, again=not final):
            generated = [
                report
                for batch in self._batches(samples, SCORED_AT_ONCE)
                for report in self._write(_own(model), self.images.load(batch), None)
            ]
        return score_reports(generated, [sample.report for sample in samples], final=final)

    def warnings(self, scores: Scores) -> list[str]:
        texts = {
            "not_english": "The reports do not seem to be in English, so the finding scores are "
            f"undefined. Where no data defines {self.headline}, {self.second_headline} ranks.",
            "ignores_image": "The model seems to ignore the image: its reports fit other patients' "
            "images about as well as their own. Do not rely on them, whatever their BLEU.",
        }
        return [text for flag, text in texts.items() if scores.get(flag)]

    def use_normals(self, model: nn.Module, images: Iterable[Tensor]) -> None:
        """Let later predictions of this model compare with the first `bank-size` of `images`."""
        if self.settings.normals == "none":
            raise UserError("this model was trained without normal images, so it cannot use any")
        images, size = iter(images), self.training.bank_size
        normals = [self._resize(image) for image in islice(images, size)]
        if next(images, None) is not None:
            log.warning("the model's bank holds %d normal images, so the others are unused", size)
        if not normals:
            raise UserError("a bank of normals needs at least one image")
        with autocast(device_of(model), "float32"):
            _own(model).site_bank = NormalBank(_own(model), normals)

    def evidence(self, model: nn.Module) -> ReportEvidence:
        return ReportEvidence(_own(model), self.tokenizer, self._resize)

    def predict(self, model: nn.Module, images: Iterable[Tensor]) -> Iterator[Prediction]:
        for batch in self._batches(map(self._resize, images), PREDICTED_AT_ONCE):
            for report in self._write(_own(model), batch, _own(model).site_bank):
                yield {"report": report}

    def draw(self, image: Tensor, prediction: Prediction) -> Image.Image:
        return with_report(image, prediction["report"])

    def _batches(self, items: Iterable[Any], most: int) -> Iterator[list[Any]]:
        size = min(max(PIXELS_AT_ONCE // self.settings.image_size**2, 1), most)
        remaining = iter(items)
        while batch := list(islice(remaining, size)):
            yield batch

    def _write(self, model: Captioner, images: list[Tensor], bank: NormalBank | None) -> list[str]:
        settings, device = self.settings, device_of(model)
        search = BeamSearch(
            self.tokenizer, settings.beams, settings.max_tokens, settings.length_penalty
        )
        # bfloat16 rounds differently for each size of batch, which would change words.
        with inference(model), autocast(device, "float32"):
            normals = bank.match(images) if bank else None
            state = model.read(torch.cat(list(model.encode_in_turn(images))), normals)
            written = search.run(model.decoder, state, len(images), device)
        return [readable(self.tokenizer.decode(row)) for row in written.tolist()]


def _own(model: nn.Module) -> Captioner:
    return cast(Captioner, model)


def _normals(dataset: Dataset[ReportSample]) -> list[ReportSample]:
    return [sample for sample in dataset.samples if sample.normal]


TASK = Captioning
