"""Runs jobs through `flwr run` on SuperLinks of its own, or in this process."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.logs import log
from server_app.mailbox import Job, Mailbox, Outcome, Seat
from server_app.runner import run_experiment, undisturbed
from server_app.transport import InProcess, WorkerLost
from simulation.flower import Flower
from simulation.plan import Lane, Plan

RESUBMISSIONS = 2
"""After a dead worker, while no round gets finished in between."""
Outcomes = Generator[tuple[int, Outcome], None, None]
"""Each job's place in the list and its outcome, as the jobs end."""
OnStart = Callable[[int], None]


def run_in_process(jobs: Sequence[Job], on_start: OnStart) -> Outcomes:
    """Without Flower or Ray."""
    for number, (experiment, folder) in enumerate(jobs):
        on_start(number)
        outcome = None
        try:
            with undisturbed():
                run_experiment(experiment, folder, InProcess)
        except (UserError, RunFailed) as failure:
            outcome = failure
        yield number, outcome


def run_through_flower(jobs: Sequence[Job], plan: Plan, on_start: OnStart) -> Outcomes:
    """Whichever lane is free takes the next job."""
    waiting = deque(enumerate(jobs))

    def serve(lane: Lane) -> Generator[tuple[int, Outcome] | None, None, None]:
        with closing(_Runner(plan, lane)) as runner:
            while waiting:
                number, job = waiting.popleft()
                on_start(number)
                label = f"run {number + 1}: " * (len(plan.lanes) > 1)
                outcome = yield from runner.run(job, label)
                yield number, outcome

    with ExitStack() as stack:
        lanes = [stack.enter_context(closing(serve(lane))) for lane in plan.lanes]
        for news in itertools.zip_longest(*lanes):
            yield from filter(None, news)
            time.sleep(0.1)


class _Runner:
    """One lane's Flower. It starts once, and again only after a worker has died."""

    def __init__(self, plan: Plan, lane: Lane) -> None:
        self._plan, self._lane = plan, lane
        self._started: tuple[Flower, Mailbox] | None = None

    def run(self, job: Job, label: str) -> Generator[None, None, Outcome]:
        """Yields whenever it would have to wait."""
        losses, last_rounds, folder = 0, None, job[1]
        while isinstance(outcome := (yield from self._attempt(job, label)), WorkerLost):
            self.close()
            rounds = folder.checkpoints.rounds()
            losses, last_rounds = (losses + 1 if rounds == last_rounds else 1), rounds
            if losses > RESUBMISSIONS:
                folder.record_failure(outcome)
                break
            log.warning("%s%s; starting Ray again", label, outcome)
        return outcome

    def close(self) -> None:
        started, self._started = self._started, None
        if started:
            started[0].close()

    def _attempt(self, job: Job, label: str) -> Generator[None, None, Outcome]:
        flower, mailbox = self._started or self._start()
        limit, card = self._lane.clients if self._plan.address else None, self._lane.server_card
        mailbox.post(job, Seat(limit, card.index if card else None))
        while True:
            was_running = flower.is_running()
            for outcome in mailbox.outcomes(log, label):
                return outcome
            if not was_running:
                return WorkerLost(f"Flower stopped early: {flower.last_words()}")
            yield

    def _start(self) -> tuple[Flower, Mailbox]:
        plan, lane = self._plan, self._lane
        flower = Flower.take(plan.address)
        self._started = flower, Mailbox(flower.folder)
        cards = [card.name for card in lane.cards]
        flower.submit(plan.federation_config(), lane.clients, plan.threads, cards)
        return self._started
