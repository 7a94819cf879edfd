"""Keeps the runs of an extended comparison on one schedule."""

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

from fedsilo_core.errors import UserError
from server_app.mailbox import Job

_STEPS = "schedule-steps"


def on_first_schedule(jobs: Sequence[Job]) -> list[Job]:
    """A continued run keeps its schedule, so the new runs that it is ranked with must take it too.

    It is measured in rounds, as arms and baselines differ in their steps a round. Arms with other
    `rounds` have their own, and one that is set outright stands.
    """
    spans: dict[int, set[Fraction]] = defaultdict(set)
    for asked, run in jobs:
        has_trained = run.checkpoints.rounds() or run.model.exists()
        if has_trained and run.experiment_file.exists() and _STEPS not in asked.training:
            stored = run.read_experiment()
            spans[asked.rounds].add(Fraction(stored.training[_STEPS], stored.local_steps))
    for found in spans.values():
        if len(found) > 1:
            raise UserError(
                f"these runs began with schedules of {float(min(found)):g} and of "
                f"{float(max(found)):g} rounds, so ranking them would be unfair. Choose another "
                f"folder, or give `training.{_STEPS}` again if they began with it"
            )
    scheduled = []
    for asked, run in jobs:
        changes = {}
        if _STEPS not in asked.training and spans[asked.rounds]:
            [span] = spans[asked.rounds]
            changes = {"training": {_STEPS: max(round(span * asked.local_steps), 1)}}
        scheduled.append((asked.changed(changes), run))
    return scheduled
