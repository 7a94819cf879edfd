"""Ranks arms, and says which differences from the reference the seeds can vouch for."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

from server_app.report.records import FAILED, UNFINISHED, Arm, Measure, mean

CONFIDENCE = 0.95
BETTER, WORSE, NOISE = "better", "worse", "within noise"
ONE_SEED, NO_SPREAD, EQUAL = "one seed: cannot tell", "no spread: cannot tell", "same scores"


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float | None
    """Half the width of the confidence interval, if the seeds give one."""
    verdict: str


def paired_difference(
    scores: Mapping[int, float], reference: Mapping[int, float]
) -> Difference | None:
    """Student's t interval of the differences, over the seeds that both have.

    Pairing removes what a seed does to both arms. One pair says nothing of noise, and nor do
    pairs that all differ alike, as a coarse score on a few images may.
    """
    gaps = [score - reference[seed] for seed, score in scores.items() if seed in reference]
    if not gaps:
        return None
    centre = statistics.fmean(gaps)
    if len(gaps) == 1:
        return Difference(centre, None, ONE_SEED)
    if all(math.isclose(gap, gaps[0], abs_tol=1e-12) for gap in gaps):
        return Difference(centre, None, NO_SPREAD if any(gaps) else EQUAL)
    quantile = float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2))
    margin = quantile * statistics.stdev(gaps) / math.sqrt(len(gaps))
    verdict = NOISE if abs(centre) <= margin else BETTER if centre > 0 else WORSE
    return Difference(centre, margin, verdict)


@dataclass(frozen=True)
class Standing:
    arm: Arm
    rank: int | None
    """Baselines and arms without a score have none."""
    by_seed: dict[int, float]
    difference: Difference | None
    verdict: str

    @property
    def mean(self) -> float | None:
        return mean(self.by_seed.values())

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over seeds."""
        return statistics.stdev(self.by_seed.values()) if len(self.by_seed) > 1 else None


class Ranking:
    def __init__(self, arms: Sequence[Arm]) -> None:
        """The reference is the first FedAvg arm, or else the first arm."""
        self.arms = arms
        self.measure = Measure.of([run for arm in arms for run in arm.runs])
        rivals = [arm for arm in arms if not arm.baseline]
        self.reference = min(rivals, key=lambda arm: arm.runs[0].experiment.strategy != "fedavg")
        self._means = [m for arm in rivals if (m := mean(self._by_seed(arm).values())) is not None]
        self.standings = sorted(
            map(self._standing, arms),
            key=lambda s: (bool(s.arm.baseline), s.mean is None, -(s.mean or 0)),
        )

    def answer(self) -> str:
        """The result in a sentence or two."""
        first, text = self.standings[0], self.measure.text
        if first.rank is None:
            return "No arm has a score, so there is no ranking."
        score = f"{text(first.mean)} ({self.measure})"
        if len(leaders := [s.arm.name for s in self.standings if s.rank == 1]) > 1:
            return f"{' and '.join(leaders)} share first place with {score}."
        if len(self._means) == 1:
            return f"{first.arm.name} scores {score}; no other arm has a score."
        is_reference = first.arm is self.reference
        other = self.standings[1].arm if is_reference else self.reference
        opening = f"{first.arm.name} ranks first with {score}."
        if not (lead := paired_difference(first.by_seed, self._by_seed(other))):
            return f"{opening} It shares no finished seed with {other.name}."
        endings = {
            BETTER: "is more than the noise between seeds",
            NOISE: "is within noise",
            ONE_SEED: "may be noise: one seed cannot tell",
        }
        ending = endings.get(lead.verdict, "cannot be judged from these seeds")
        return f"{opening} Its lead of {text(lead.mean)} over {other.name} {ending}."

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The header and rows, for the page and the terminal alike."""
        header = ["Rank", "Arm", "Mean ± SD", "Each seed", "Difference", "95% interval", "Verdict"]
        text, rows = self.measure.text, []
        for standing in self.standings:
            gap, spread = standing.difference, standing.spread
            seeds = [text(standing.by_seed.get(run.experiment.seed)) for run in standing.arm.runs]
            interval = ""
            if gap and gap.margin is not None:
                low, high = gap.mean - gap.margin, gap.mean + gap.margin
                interval = f"{text(low, '+')} to {text(high, '+')}"
            rows.append(
                [
                    str(standing.rank or ""),
                    standing.arm.name,
                    text(standing.mean) + f" ± {text(spread)}" * (spread is not None),
                    ", ".join(seeds),
                    text(gap.mean, "+") if gap else "",
                    interval,
                    standing.verdict,
                ]
            )
        return header, rows

    def _by_seed(self, arm: Arm) -> dict[int, float]:
        scores = {run.experiment.seed: self.measure.read(run.final) for run in arm.completed}
        return {seed: score for seed, score in scores.items() if score is not None}

    def _standing(self, arm: Arm) -> Standing:
        by_seed, rank, difference = self._by_seed(arm), None, None
        if (own := mean(by_seed.values())) is not None and not arm.baseline:
            rank = 1 + sum(other > own for other in self._means)
        if arm is self.reference:
            verdicts = ["reference"]
        else:
            difference = paired_difference(by_seed, self._by_seed(self.reference))
            verdicts = [difference.verdict] if difference else []
        for status in (FAILED, UNFINISHED):
            if count := sum(run.status == status for run in arm.runs):
                verdicts.append(status if count == len(arm.runs) else f"{count} {status}")
        return Standing(arm, rank, by_seed, difference, "; ".join(verdicts))
