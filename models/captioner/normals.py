"""A site's bank of normal images. It lives in the site's memory alone, never in a model's state."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fedsilo_core.hardware import to_device
from models.captioner.network import Captioner, inference

PAIRING_SIZE = 224


class NormalBank:
    """Normal images at the model's size, and their descriptions, encoded once for many steps."""

    descriptions: Tensor  # [n, R, D]

    def __init__(self, model: Captioner, images: Sequence[Tensor]) -> None:
        self.model = model
        self.settings = model.settings
        self.images = images[:1] if self.settings.normals == "one" else images
        if self.settings.normals == "pair":
            self._thumbnails = _thumbnails(images)
        self.refresh()

    def refresh(self) -> None:
        """Follow the encoder as it learns. Evaluation mode leaves BatchNorm's statistics alone."""
        with inference(self.model):
            self.descriptions = self._describe(self.images)

    def draw(self, images: Sequence[Tensor]) -> Tensor:
        """For training: each image's normals, [B, draws · R, D], drawn with replacement."""
        if self.settings.normals == "pair":
            chosen = self._nearest(images)
        else:
            chosen = torch.randint(len(self.images), (len(images), self.settings.draws))
        if self.settings.backprop_normals:
            return self._describe([self.images[index] for index in chosen[:, 0].tolist()])
        return self._look_up(chosen)

    def match(self, images: Sequence[Tensor]) -> Tensor:
        """For prediction: nothing is drawn, so that an image always gets the same report."""
        if self.settings.normals == "pair":
            return self._look_up(self._nearest(images))
        count = len(self.images) if self.settings.normals == "contrastive" else 1
        return self._look_up(torch.arange(count)[None])

    def _describe(self, images: Sequence[Tensor]) -> Tensor:
        assert self.model.contrast is not None
        parts = map(self.model.contrast.describe, self.model.encode_in_turn(images))
        return torch.cat(list(parts)).float()

    def _look_up(self, chosen: Tensor) -> Tensor:
        return self.descriptions[to_device(chosen, self.descriptions.device)].flatten(1, 2)

    def _nearest(self, images: Sequence[Tensor]) -> Tensor:
        """[B, 1]: the closest normal image in pixels, other than the image itself."""
        exact = "donot_use_mm_for_euclid_dist"
        distances = torch.cdist(_thumbnails(images), self._thumbnails, compute_mode=exact)
        return distances.masked_fill(distances == 0, torch.inf).argmin(1, keepdim=True)


def _thumbnails(images: Sequence[Tensor]) -> Tensor:
    size = min(images[0].shape[-1], PAIRING_SIZE)
    grey = (image.float().mean(0, keepdim=True) for image in images)
    return torch.stack([F.adaptive_avg_pool2d(image, size).flatten() for image in grey])
