"""Small protocols that a task may implement beside `Task`. A first line says what one is for."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from torch import Tensor, nn


@runtime_checkable
class UsesNormals(Protocol):
    """A model that compares its input with normal images."""

    def use_normals(self, model: nn.Module, images: Iterable[Tensor]) -> None:
        """Later predictions of this loaded model use these images. Its weights do not change."""
