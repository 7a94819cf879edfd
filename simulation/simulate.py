"""Plans, launches and shows a list of runs."""

from collections.abc import Sequence
from contextlib import closing

from fedsilo_core.errors import UserError
from fedsilo_core.logs import log
from server_app.experiment import Experiment
from server_app.mailbox import Job, Outcome
from server_app.report.run_page import refresh_report
from simulation.flower import head_start
from simulation.launcher import run_in_process, run_through_flower
from simulation.plan import Demand, Plan
from simulation.planning import plan_for
from simulation.progress import Display, live_display


def simulate(
    jobs: Sequence[Job], *, in_process: bool = False, ray_address: str | None = None
) -> list[Outcome]:
    """Each job's outcome; None is success. Mistakes that show at once are raised instead.

    Finished jobs are skipped, and the others share one plan.
    """
    if in_process and ray_address:
        raise UserError("--in-process runs without Ray, so it cannot go with --ray-address")
    jobs = [(folder.reconcile(experiment), folder) for experiment, folder in jobs]
    outcomes: list[Outcome] = [None] * len(jobs)
    due = [n for n, (experiment, folder) in enumerate(jobs) if not folder.is_finished(experiment)]
    with live_display() as display:
        for n in sorted(set(range(len(jobs))) - set(due)):
            refresh_report(jobs[n][1])  # in case it was stopped between its summary and its report
        if not due:
            log.info("finished already; nothing is changed")
            return outcomes
        if len(due) < len(jobs):
            log.info("%d of %d runs are finished already", len(jobs) - len(due), len(jobs))
        demand = Demand.of([experiment for experiment, _ in jobs], len(due))
        unfinished = [jobs[n] for n in due]
        with head_start(ray_address, wanted=not in_process):
            plan = plan_for(demand, unfinished, in_process=in_process, ray_address=ray_address)
            planned = [(_as_planned(asked, plan), folder) for asked, folder in unfinished]
            ended = _launch(planned, plan, display, in_process, several=len(jobs) > 1)
    for n, outcome in zip(due, ended, strict=True):
        outcomes[n] = outcome
    return outcomes


def _as_planned(experiment: Experiment, plan: Plan) -> Experiment:
    resources = experiment.resources
    # A cluster's GPUs need not be on this node, where the server runs.
    device = "auto" if plan.address and resources.device == "cuda" else resources.device
    threads = resources.cpus_per_client or plan.threads
    return experiment.changed({"resources": {"cpus-per-client": threads, "device": device}})


def _launch(
    jobs: Sequence[Job], plan: Plan, display: Display, in_process: bool, *, several: bool
) -> list[Outcome]:
    outcomes: list[Outcome] = [None] * len(jobs)
    under_way: list[int] = []

    def on_start(n: int) -> None:
        log.info("%s: %s", f"run {n + 1}/{len(jobs)}" if several else "run", jobs[n][1].path)
        under_way.append(n)
        display.follow(jobs[under_way[0]])

    results = (
        run_in_process(jobs, on_start) if in_process else run_through_flower(jobs, plan, on_start)
    )
    with closing(results):
        for n, outcome in results:
            outcomes[n] = outcome
            under_way.remove(n)
            if under_way:
                display.follow(jobs[under_way[0]])
            if outcome:
                refresh_report(jobs[n][1])  # Flower may have died before the run could write it
                if several:
                    log.warning("run %d failed, and the others go on: %s", n + 1, outcome)
    return outcomes
