"""Small protocols that a task may implement beside `Task`. A first line says what one is for."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn

from models.backbones import Backbone
from models.task import Prediction


@runtime_checkable
class UsesNormals(Protocol):
    """A model that compares its input with normal images."""

    def use_normals(self, model: nn.Module, images: Iterable[Tensor]) -> None:
        """Later predictions of this loaded model use these images. Its weights do not change."""


@runtime_checkable
class Distils(Protocol):
    """A model that can learn from other models' outputs on unlabelled images."""

    def distillation_loss(
        self, student: nn.Module, teachers: Sequence[nn.Module], images: list[Tensor]
    ) -> Tensor:
        """A mean over the images, with a gradient for the student; 0 if all models agree."""
        ...


class HiddenLayer(NamedTuple):
    """Units that can be reordered without changing the model's outputs."""

    rows: tuple[str, ...]
    """The tensors whose first axis runs over the units: the layer's weight and bias."""
    columns: tuple[str, ...]
    """Those whose second axis does: the weights of all layers that read the units."""


@runtime_checkable
class Permutable(Protocol):
    """Heads with plain hidden layers, whose units no residual path or norm ties to a place."""

    def hidden_layers(self) -> Sequence[HiddenLayer]:
        """From the input towards the output."""
        ...


Reading = Any
"""A model's pass over one image, up to where its claims part ways. It keeps its gradient."""


class Claim(Protocol):
    """One thing that a model says of an image, such as a sentence or a box, or leaves unsaid."""

    text: str
    said: bool
    box: list[float] | None
    """x1 y1 x2 y2, as shares of the image's width and height."""
    topic: str
    """The class or finding that it is about, if there is one."""
    present: bool
    """Whether the model's answer has the topic. A counterfactual removes it, or else induces it."""

    def score(self, reading: Reading) -> Tensor:
        """The log-odds of what `text` says, as a scalar."""
        ...

    def lead(self, reading: Reading) -> Tensor:
        """A scalar like log-odds, which falls below 0 about where the answer changes."""
        ...

    def holds(self, prediction: Prediction) -> bool:
        """Whether a whole prediction, for a changed image of the same size, keeps the answer."""
        ...

    def outcome(self, prediction: Prediction) -> str:
        """In words, what such a prediction says instead."""
        ...


class Evidence(Protocol):
    """What explanations need of a model. Pixels are float [3, H, W], from 0 to 255."""

    noun: str
    """What a reader calls a claim."""
    backbone: Backbone
    blends: Sequence[float]
    """The image's shares in the blends with its blur at which a map's gradients are taken."""

    def pixels(self, image: Tensor) -> Tensor:
        """An image of any size as the model takes it, on the model's device."""
        ...

    def read(self, pixels: Tensor) -> Reading: ...

    def claims(self, image: Tensor, prediction: Prediction, wanted: Sequence[str]) -> list[Claim]:
        """What the prediction says, and a claim for each thing that the user `wanted` induced."""
        ...

    def attention(self, claim: Claim) -> Tensor | None:
        """Weights on a grid over the whole image, if the model attends to it."""
        return None

    def normals(self, pixels: Tensor, claim: Claim) -> Tensor | None:
        """The share of each image of `UsesNormals.use_normals` in the claim, if any are in use."""
        return None

    def findings(self, sample: Any) -> Iterable[str]:
        """The topics that a labelled sample truly has."""
        ...


@runtime_checkable
class Explains(Protocol):
    """A model whose claims have a differentiable score."""

    def evidence(self, model: nn.Module) -> Evidence: ...
