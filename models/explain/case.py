"""All that is found out about one image."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedsilo_core.errors import UserError
from models.explain.counterfactuals import BUDGET_STEPS, SEARCH_STEPS, Adversary, Altered
from models.explain.grad_cam import grad_cam, with_peak_of_one
from models.optional import Claim, Explains
from models.task import Prediction, Task

Progress = Callable[[str, float], object]
"""Takes what is being done, and the share of it that is done."""


@dataclass
class Explanation:
    number: int
    claim: Claim
    heat: Tensor
    """Over the whole image, at the model's size, from 0 to 1. So is `attention`, on its grid."""
    attention: Tensor | None
    normals: Tensor | None
    searched: bool = False
    counterfactual: Altered | None = None
    favouring: Altered | None = None
    opposing: Altered | None = None


class Case:
    """An image, the model's answer, and a map for each of its claims."""

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        image: Tensor,
        induce: Sequence[str] = (),
        progress: Progress = lambda *_: None,
    ) -> None:
        if not isinstance(task, Explains):
            raise UserError(f"a {task.spec.task} model cannot explain its answers")
        self._task, self._model, self.image = task, model, image
        self.evidence = evidence = task.evidence(model)
        self.prediction = self._predict(image)
        claims = evidence.claims(image, self.prediction, induce)
        own = len(claims) - len(induce)
        asked = dict(zip(induce, claims[own:], strict=True))
        self._inducing = bool(induce)
        self.needless = [text for text, claim in asked.items() if not claim.holds(self.prediction)]
        """What was to be induced, but is in the answer already."""
        claims[own:] = [claim for text, claim in asked.items() if text not in self.needless]
        pixels = evidence.pixels(image)
        self.explanations: list[Explanation] = []
        for claim, heat in zip(claims, grad_cam(evidence, pixels, claims), strict=True):
            attention = evidence.attention(claim)
            attention = None if attention is None else with_peak_of_one(attention).cpu()
            number, normals = len(self.explanations) + 1, evidence.normals(pixels, claim)
            self.explanations.append(Explanation(number, claim, heat.cpu(), attention, normals))
            progress("drawing the maps", number / len(claims))
        self._own, self._asked = self.explanations[:own], self.explanations[own:]

    def choose(self, count: int, numbers: Collection[int] = ()) -> list[Explanation]:
        """Those that were asked for, or else the `count` that matter most.

        What the model found comes before what it did not, and each topic before any repeats.
        """
        if numbers or self._inducing:
            return [own for own in self._own if own.number in numbers] + self._asked
        seen: Counter[str] = Counter()

        def rank(explanation: Explanation) -> tuple[bool, bool, int]:
            claim = explanation.claim
            seen[claim.topic] += 1
            return not claim.topic, not claim.present, seen[claim.topic]

        return sorted(self._own, key=rank)[:count]

    def add_counterfactuals(
        self, chosen: Sequence[Explanation], budget: float, progress: Progress = lambda *_: None
    ) -> None:
        """With a `budget` above 0, also the two changes of that size for and against each claim."""
        steps, done = len(chosen) * (SEARCH_STEPS + 2 * BUDGET_STEPS * bool(budget)), 0

        def on_step() -> None:
            nonlocal done
            done += 1
            progress(f"changing the image for {self.evidence.noun} {own.number}", done / steps)

        adversary = Adversary(self.evidence, self._predict, self.image, on_step)
        for own in chosen:
            own.counterfactual, own.searched = adversary.smallest_flip(own.claim), True
            if budget:
                own.favouring = adversary.within_budget(own.claim, budget, favour=True)
                own.opposing = adversary.within_budget(own.claim, budget, favour=False)

    @torch.no_grad()
    def _predict(self, image: Tensor) -> Prediction:
        return next(self._task.predict(self._model, [image]))
