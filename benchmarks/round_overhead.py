"""A simulated round through Flower and Ray, against the same local steps in a bare loop.

    python benchmarks/round_overhead.py [EXPERIMENT] [--seconds 60] [--threads N] [--scoring]

One client serves the sites in turn, and `local-steps` is chosen so that a round takes about
`--seconds`. Round 2 is timed, from the end of round 1 to its own: messages, aggregation and the
checkpoint are in it. Scoring is left out, unless `--scoring` adds the same scoring to both sides.
The bare loop starts from the same weights, with the same batches, seeds and rates.
"""

import argparse
import datetime
import re
import tempfile
import time
from pathlib import Path

import torch

from client_app.batches import batches
from client_app.silo import SiloReader
from fedsilo_core.hardware import choose_device
from fedsilo_core.seeds import derive_seed
from fedsilo_core.wire import Tensors
from models.roles import load_tensors
from server_app.experiment import Experiment
from server_app.experiment_file import load_experiment
from server_app.opening import task_with_assets, write_demo_data
from server_app.run_folder import RunFolder
from simulation.machine import Machine
from simulation.simulate import simulate
from strategies.base import Workspace

_STEPS_TO_CALIBRATE = 3


class BareLoop:
    """The task's steps on each site's batches, with one model and no federation."""

    def __init__(self, experiment: Experiment) -> None:
        task = task_with_assets(experiment.spec)
        write_demo_data(experiment, task)
        reader, target = SiloReader(task), experiment.target
        self.silos = [reader.silo(n, d, target.unlabelled) for n, d in experiment.sites.items()]
        self.scored = [silo.val.samples for silo in self.silos if silo.val]
        self.scored += [task.read(target.test, target.rename).samples] if target.test else []
        model = task.build(initial=True).to(choose_device(experiment.resources.device))
        self.work = Workspace(
            task, model, task.roles(model), self.silos[0].target, experiment.seed,
            experiment.batch_size, experiment.local_steps, task.training.precision,
        )  # fmt: skip

    def train(self, steps: range, start: Tensors) -> float:
        """Seconds."""
        work, training, started = self.work, self.work.task.training, time.perf_counter()
        for silo in self.silos:
            load_tensors(work.model, start)
            optimizer = training.make_optimizer(work.task.parameter_groups(work.model))
            with work.autocast():
                learner = work.task.learner(work.model.train(), silo.train)
            samples = silo.train.samples
            for step, batch in batches(work, silo.name, samples, steps, learner.wants_target):
                torch.manual_seed(derive_seed(work.seed, silo.name, step, "task"))
                for part in batch.split(training.micro_batch or work.batch_size):
                    with work.autocast():
                        losses = learner.forward(part, step).losses
                    torch.stack([loss.float() for loss in losses.values()]).sum().backward()
                training.take_step(optimizer, training.rate_factor(step))
                learner.after_step(step)
        next(work.model.parameters()).sum().item()  # waits for a GPU
        return time.perf_counter() - started

    def decode(self, steps: range) -> None:
        """Leaves the images of these steps in the cache, as training on them would."""
        work = self.work
        for silo in self.silos:
            for _ in batches(
                work, silo.name, silo.train.samples, steps, lambda _: bool(work.target)
            ):
                pass
        for samples in self.scored:
            self.work.task.images.load(samples)

    def score(self) -> float:
        started = time.perf_counter()
        with self.work.autocast():
            for samples in self.scored:
                self.work.task.evaluate(self.work.model, samples)
        return time.perf_counter() - started


def measure(
    name: str = "demo-detection",
    seconds: float = 60,
    threads: int | None = None,
    *,
    scoring: bool = False,
) -> dict[str, float]:
    """Seconds, but for `ratio` and `local_steps`."""
    threads = threads or min(Machine.here(with_gpus=False).cpus, 8)
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as scratch:
        experiment = _experiment(name, threads, scoring, Path(scratch))
        bare = BareLoop(experiment)
        bare.train(range(1, 2), {})
        a_step = bare.train(range(2, 2 + _STEPS_TO_CALIBRATE), {}) / _STEPS_TO_CALIBRATE
        steps = max(round(seconds / a_step), 1)

        folder, started = RunFolder(Path(scratch, "run")), time.time()
        [failure] = simulate([(experiment.changed({"local-steps": steps}), folder)])
        if failure:
            raise failure
        ended = time.time()
        marks = ("sites and their", "round 1/2", "round 2/2")
        opened, first, second = (_logged_at(folder, mark) for mark in marks)
        at_sites = sum(row.get("seconds", 0) for row in folder.read_metrics() if row["round"] == 2)

        start = folder.checkpoints.load(1)
        bare.decode(range(steps))
        baseline = bare.train(range(steps, 2 * steps), start.frozen | start.state.model)
        baseline += bare.score()
    return {
        "ours": second - first,
        "baseline": baseline,
        "ratio": (second - first) / baseline,
        "outside_sites": second - first - at_sites,
        "start": opened - started,
        "end": ended - second,
        "local_steps": steps,
    }


def _experiment(name: str, threads: int, scoring: bool, scratch: Path) -> Experiment:
    """With a schedule of one step, all later steps are of the last kind, with any teacher."""
    settings = {"rounds": 2, "strategy": "fedavg", "training.schedule-steps": 1}
    settings |= {"resources.clients": 1, "resources.cpus-per-client": threads}
    settings |= {"report.cross-site": False, "report.local-models": False, "report.samples": 0}
    experiment = load_experiment(name, settings, scratch)
    if scoring:
        return experiment
    sites = {site: {"pooled-with": []} for site in experiment.sites}  # which are not validated
    return experiment.changed({"sites": sites, "target": {"test": None}})


def _logged_at(folder: RunFolder, text: str) -> float:
    found = re.search(rf"^(\S+ \S+) INFO {text}", folder.log_file.read_text(), re.MULTILINE)
    assert found, f"the log has no line '{text}'"
    return datetime.datetime.fromisoformat(found[1]).timestamp()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", nargs="?", default="demo-detection")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--scoring", action="store_true")
    asked = parser.parse_args()
    found = measure(asked.experiment, asked.seconds, asked.threads, scoring=asked.scoring)
    print(
        f"a round of {found['local_steps']} steps a site, "
        f"{'with' if asked.scoring else 'without'} scoring\n"
        f"ours      {found['ours']:6.2f} s ({found['outside_sites']:.2f} s outside the sites)\n"
        f"baseline  {found['baseline']:6.2f} s\n"
        f"ratio     {found['ratio']:6.3f}\n"
        f"once a run: {found['start']:.1f} s until round 1, {found['end']:.1f} s after the last"
    )


if __name__ == "__main__":
    main()
