"""Adversarial explanations (Woods et al. 2019): changes to an image that move a model's answer.

A change is sought at the model's size and kept smooth, so that it survives resizing. What is
returned is an 8-bit image of the original's size. Sizes are the rms, as a share of white.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from models.explain.changes import (
    WHITE,
    blur,
    extent,
    is_grey,
    rms,
    slopes,
    stretch,
    unit,
    without_colour,
)
from models.optional import Claim, Evidence, Reading
from models.task import Prediction

LIMIT = 0.1
"""No larger change is tried."""
SEARCH_STEPS = 40
BUDGET_STEPS = 12
_FIRST_SIZE = 0.002
_GROWTH = 1.3
_SURROUNDINGS = 3  # times a box's side
_MARGIN = 0.25  # in log-odds: an answer on the very edge could turn back on another device
_SMOOTHING = 1 / 128  # of the image's shorter side


@dataclass(frozen=True)
class Altered:
    image: Tensor
    size: float
    prediction: Prediction
    """Of the whole model, run again on `image`."""


@dataclass(frozen=True)
class Adversary:
    """Changes one image. `on_step` is called after each gradient."""

    evidence: Evidence
    predict: Callable[[Tensor], Prediction]
    image: Tensor
    on_step: Callable[[], object] = lambda: None

    def smallest_flip(self, claim: Claim) -> Altered | None:
        """The smallest change found that overturns the claim; None if there was none.

        As in Woods et al.'s Algorithm 1, the change shrinks while the goal is met and follows the
        gradient while it is not. Its size moves by factors (Rony et al. 2019), so that tens of
        steps do for any model, where steps of a fixed length need hundreds.
        """
        pixels = self.evidence.pixels(self.image)
        change, size = torch.zeros_like(pixels), _FIRST_SIZE
        best, best_size, first_success = None, float("inf"), SEARCH_STEPS
        for step in range(SEARCH_STEPS):
            lead, ascent = self._ascent(claim.lead, pixels, change)
            reached = lead < -_MARGIN
            if reached and size < best_size:
                altered = self._altered(change)
                if reached := not claim.holds(altered.prediction):
                    best, best_size, first_success = altered, size, min(first_success, step)
            # From the first success on, the steps die away.
            pace = min((SEARCH_STEPS - step) / max(SEARCH_STEPS - first_success, 1), 1)
            factor = _GROWTH ** (pace if best is None else pace / 2)
            size = size / factor if reached else min(size * factor, LIMIT)
            change = WHITE * size * unit(unit(change) - 0.5 * pace * ascent)
        if best is None and not claim.holds((altered := self._altered(change)).prediction):
            return altered  # the answer changed in a way that its lead does not see
        return best

    def within_budget(self, claim: Claim, budget: float, *, favour: bool) -> Altered:
        """The change of this size that most raises the claim's score, or most lowers it.

        The steps shrink linearly. One that leaves the budget is drawn back to it. A small box gets
        the budget of its surroundings alone: the whole image's would bury it.
        """
        pixels = self.evidence.pixels(self.image)
        limit = WHITE * budget * min(_SURROUNDINGS * extent(claim.box), 1)
        change = torch.zeros_like(pixels)
        for left in range(BUDGET_STEPS, 0, -1):
            _, ascent = self._ascent(claim.score, pixels, change)
            length = 5 * limit * left / (BUDGET_STEPS * (BUDGET_STEPS + 1) / 2)
            change = change + length * (ascent if favour else -ascent)
            change = change * (limit / rms(change)).clamp(max=1)
        return self._altered(change)

    @torch.enable_grad()
    def _ascent(
        self, measure: Callable[[Reading], Tensor], pixels: Tensor, change: Tensor
    ) -> tuple[float, Tensor]:
        """The measure of the changed image, and the smooth direction in which it rises."""
        changed = (pixels + change).clamp(0, WHITE).requires_grad_()
        value = measure(self.evidence.read(changed))
        (slope,) = slopes(value, [changed])
        slope = blur(slope, _SMOOTHING * min(pixels.shape[1:]))
        self.on_step()
        return value.item(), unit(without_colour(slope) if is_grey(pixels) else slope)

    def _altered(self, change: Tensor) -> Altered:
        original = self.image.float()
        image = (original + stretch(change.cpu(), original.shape[1:])).round().clamp(0, WHITE)
        size, image = rms(image - original).item() / WHITE, image.byte()
        return Altered(image, size, self.predict(image))
