"""BatchNorm statistics of the target's own images (AdaBN, Li et al. 2016)."""

from typing import Any

import torch
from torch import nn

from models.roles import Role
from strategies.base import Workspace


def adapt_statistics(work: Workspace, model: nn.Module, images: int) -> None:
    """Estimate them anew in `model`, and leave it in evaluation mode.

    Nothing changes without target images, or where training leaves the statistics fixed.
    """
    model.eval()
    names = {key.rpartition(".")[0] for key, role in work.roles.items() if role is Role.STATISTIC}
    layers: list[Any] = [model.get_submodule(name) for name in names]
    if not layers:
        return
    momenta = [layer.momentum for layer in layers]
    for layer in layers:
        layer.train().momentum = None  # all batches count equally
        layer.num_batches_tracked.zero_()
    for batch in work.target_batches(images, "statistics"):
        with torch.no_grad(), work.autocast():
            work.task.features(model, batch)
    for layer, momentum in zip(layers, momenta, strict=True):
        layer.eval().momentum = momentum
