"""The Task protocol: all that the federation knows of a model.

Images are uint8 [3, H, W] tensors on the CPU, and a task moves them to its model's device. The
caller sets autocast and seeds PyTorch's global generator; a task draws from that alone.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Protocol

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor, nn

from data.dataset import Dataset, SiteData, Source
from data.images import ImageStore
from fedsilo_core.settings import Settings
from models.roles import Role, roles_of
from models.training import TrainingSettings

Scores = dict[str, float | None]
"""Only numbers; None is undefined. A score of one class is named like `ap50/car`."""
Prediction = dict[str, Any]
Weighting = Literal["equal", "examples"]
FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
"""It cannot hold a path: a site writes the assets that it is sent."""


class TaskSpec(Settings):
    """All that it takes to make the same task at a site, or from a saved model."""

    task: str
    classes: tuple[str, ...] = ()
    adaptation: str = "none"
    model: dict[str, Any] = {}
    training: dict[str, Any] = {}
    assets: dict[FileName, str] = {}
    """Text files that belong to the model, by name, such as a tokenizer."""


@dataclass(frozen=True)
class Batch:
    """Labelled images at the task's size, and as many unlabelled ones where they are needed."""

    samples: Sequence[Any]
    images: list[Tensor]
    target_images: list[Tensor] = field(default_factory=list)

    def split(self, size: int) -> Iterator["Batch"]:
        for start in range(0, len(self.samples), size):
            part = slice(start, start + size)
            yield Batch(self.samples[part], self.images[part], self.target_images[part])


@dataclass(frozen=True)
class Instances:
    """Labelled feature vectors: a detector's regions, or a captioner's images."""

    features: Tensor  # [N, D]
    labels: Tensor  # [N], below `classes`; negative for a row that does not count
    classes: int


@dataclass(frozen=True)
class Forward:
    """One forward pass over a batch."""

    losses: dict[str, Tensor]
    """Named scalars, each a mean over the batch. Their sum is minimised."""
    features: Tensor
    """[images, D], pooled as by `Task.features`, with their gradient."""
    instances: Instances | None = None


class Learner(Protocol):
    """A task's side of one round of local training. Steps count from 0 across all rounds."""

    def wants_target(self, step: int) -> bool:
        """Whether this step's batch must hold unlabelled target images."""
        return False

    def forward(self, batch: Batch, step: int) -> Forward: ...

    def after_step(self, step: int) -> None:
        """Called once after each optimiser step."""

    def companions(self) -> dict[str, nn.Module]:
        """Models that train beside the shared one, such as a teacher, by name."""
        return {}


class Task(Protocol):
    Model: ClassVar[type[Settings]]
    """The settings of `[model]`. Their defaults are the preset `small`."""
    Training: ClassVar[type[TrainingSettings]]
    presets: ClassVar[Mapping[str, Mapping[str, Any]]]
    """Each is a part of an experiment file, which the user's own file overrides."""
    adaptations: ClassVar[tuple[str, ...]] = ("none",)
    """The last is the default when there is an unlabelled target."""
    headline: ClassVar[str]
    """The score that ranks models; higher is better."""
    second_headline: ClassVar[str] = ""
    """The score that ranks where the data leaves `headline` undefined."""
    tallies: ClassVar[Mapping[str, Mapping[str, str]]] = {}
    """Counts by class that the report sets side by side: for each title, scores by label."""
    weighting: ClassVar[Weighting]
    """How sites are weighted by default."""
    has_final_scores: ClassVar[bool] = False
    """Whether `evaluate(final=True)` gives more than a round's evaluation."""

    spec: TaskSpec
    training: TrainingSettings
    images: ImageStore
    """Loads samples at the size that the model takes."""

    def __init__(self, spec: TaskSpec) -> None:
        """Raises `UserError` for a spec that this task cannot run. Reads no file."""

    @staticmethod
    def demo(folder: Path) -> dict[str, Any]:
        """The built-in experiment, on the data that `write_demo` puts in `folder`."""
        ...

    @staticmethod
    def write_demo(folder: Path) -> None: ...

    def make_assets(self) -> dict[str, str]:
        """Called once, on the server, before anything is built. Uses no private data."""
        return {}

    def build(self, *, initial: bool = False) -> nn.Module:
        """Only the server's `initial` model loads pretrained weights; sites download nothing."""
        ...

    def roles(self, model: nn.Module) -> dict[str, Role]:
        return roles_of(model)

    def read(self, source: Source, rename: Mapping[str, str]) -> Dataset[Any]:
        """Raises `UserError` for data that cannot be used."""
        ...

    def read_site(self, site: SiteData) -> tuple[Dataset[Any], Dataset[Any] | None]:
        """Training and validation data."""
        train = self.read(site.train, site.rename)
        return train, self.read(site.val, site.rename) if site.val else None

    def training_notes(self, train: Dataset[Any]) -> list[str]:
        """What a site should be told about all that it trains on, however that was put together."""
        return []

    def check_counts(self, counts: Mapping[str, int]) -> None:
        """Refuse a federation that has nothing to learn from, given all sites' summed counts."""

    def parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        return [{"params": [p for p in model.parameters() if p.requires_grad]}]

    def learner(self, model: nn.Module, train: Dataset[Any]) -> Learner:
        """`model` holds the round's weights."""
        ...

    def features(self, model: nn.Module, images: list[Tensor]) -> Tensor:
        """float32 [images, D] of unlabelled images at the task's size, with their gradient."""
        ...

    def evaluate(self, model: nn.Module, samples: Sequence[Any], *, final: bool = False) -> Scores:
        """Leaves the model in evaluation mode."""
        ...

    def warnings(self, scores: Scores) -> list[str]:
        """What the user should be told about a model with these final scores."""
        return []

    def predict(self, model: nn.Module, images: Iterable[Tensor]) -> Iterator[Prediction]:
        """JSON-ready results for images of any size, in order."""
        ...

    def draw(self, image: Tensor, prediction: Prediction) -> Image.Image: ...


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
