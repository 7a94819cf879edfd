"""Small protocols that a task may implement beside `Task`. A first line says what one is for."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn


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
