"""BatchNorm statistics of the target's own images (AdaBN, Li et al. 2016)."""

import torch
from torch import nn

from models.roles import Role
from strategies.base import Workspace


def adapt_statistics(work: Workspace, model: nn.Module, images: int) -> None:
    """Estimate them anew in `model`, a spare copy, and leave it in evaluation mode.

    Nothing changes without target images, or where training leaves the statistics fixed.
    """
    model.eval()
    names = {key.rpartition(".")[0] for key, role in work.roles.items() if role is Role.STATISTIC}
    if not names:
        return
    for name in names:
        layer = model.get_submodule(name).train()
        layer.momentum = None  # type: ignore[assignment]  # all batches count equally
        layer.get_buffer("num_batches_tracked").zero_()
    for batch in work.target_batches(images, "statistics"):
        with torch.no_grad(), work.autocast():
            work.task.features(model, batch)
    model.eval()
