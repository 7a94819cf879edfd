"""Plans, launches and shows a list of runs."""

from collections.abc import Sequence
from contextlib import closing

from fedsilo_core.logs import log
from server_app.jobs import Job, Outcome
from server_app.report.run_page import refresh_report
from simulation.launcher import run_in_process, run_through_flower
from simulation.plan import Machine, make_plan
from simulation.progress import live_display


def simulate(jobs: Sequence[Job], *, in_process: bool = False) -> list[Outcome]:
    """Each job's outcome; None is success. Mistakes that show at once are raised instead.

    Finished jobs are skipped, and the others share one start of Ray.
    """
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
        # Of all jobs, so that the runs of a rerun get the threads that the first ones had.
        widest = max((job[0] for job in jobs), key=lambda e: len(e.training_sites))
        if in_process:
            widest = widest.changed({"resources": {"clients": 1}})
        plan = make_plan(widest, Machine.here())
        log.info("plan: %s%s", plan, ", in this process" * in_process)

        planned = []
        for experiment, folder in (jobs[n] for n in due):
            threads = experiment.resources.cpus_per_client or plan.cpus_per_client
            planned.append(
                (experiment.changed({"resources": {"cpus-per-client": threads}}), folder)
            )
        results = run_in_process(planned) if in_process else run_through_flower(planned, plan)
        with closing(results):
            for count, (n, job) in enumerate(zip(due, planned, strict=True), 1):
                log.info(
                    "%s: %s", f"run {count}/{len(due)}" if len(jobs) > 1 else "run", job[1].path
                )
                display.follow(job)
                outcomes[n] = next(results)
                if outcomes[n]:
                    refresh_report(job[1])  # Flower may have died before the run could write it
                    if len(jobs) > 1:
                        log.warning("this run failed, and the others go on: %s", outcomes[n])
    return outcomes
