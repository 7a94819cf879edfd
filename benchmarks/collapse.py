"""Does a first average collapse when the sites' heads did not share a start, and can FedMA mend it?

python benchmarks/collapse.py SHARED [--seeds 3]

FedPT (Lu 2023) reports 4.08 AP for the mean of two models that score 35.88 and 40.15. Here two of
the street cameras train for one long round, without a teacher. As in the paper, the backbone is
pretrained and has no pyramid, and the heads have no norm layers. The sites' heads start alike or
apart; nothing else differs. Scores are AP50 on the target.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.timing import mean_and_spread
from client_app.local_loop import train_round
from client_app.silo import SiloReader
from fedsilo_core.hardware import choose_device
from fedsilo_core.wire import Tensors
from models.detector.permutable import HIDDEN_LAYERS
from models.roles import copy_tensors, load_tensors, moving_keys
from server_app.experiment import Experiment
from server_app.experiment_file import load_experiment
from server_app.opening import task_with_assets
from strategies.averaging import mean_of
from strategies.base import SiteHalf, Update, Workspace
from strategies.fedma import matched

SITES, STEPS = ("kitti", "night"), 300
SETTINGS = {
    "adaptation": "none",
    "model.strides": [16],
    "model.pyramid-width": 0,
    "model.anchor-sizes": [[24, 48, 96, 192]],
    "model.quick-heads": False,
    "training.optimizer": "adamw",
    "training.learning-rate": 3e-4,
    "training.schedule-steps": STEPS,
}


def scores(experiment: Experiment, seed: int) -> Iterator[tuple[str, float]]:
    task = task_with_assets(experiment.spec)
    test = task.read(experiment.target.test, {}).samples

    def trained(site: str, start: int) -> tuple[Workspace, Tensors]:
        torch.manual_seed(start)
        model = task.build(initial=True).to(choose_device()).train()
        roles, train = task.roles(model), SiloReader(task).silo(site, experiment.sites[site]).train
        work = Workspace(task, model, roles, [], seed, experiment.batch_size, STEPS, "auto")
        learner, half = task.learner(model, train), SiteHalf(None, work, {}, {})
        train_round(work, learner, half, site, train.samples, 1, lambda *_: None)
        return work, copy_tensors(model, moving_keys(roles))

    work, first = trained(SITES[0], 2 * seed)

    def score_of_mean(*models: Tensors) -> float:
        updates = (Update(str(n), 1, {"model": model}) for n, model in enumerate(models))
        load_tensors(work.model, mean_of(updates).result())
        with work.autocast():
            return task.evaluate(work.model, test)["ap50"]

    yield f"{SITES[0]} alone", score_of_mean(first)
    for heads, start in {"shared": 2 * seed, "independent": 2 * seed + 1}.items():
        _, second = trained(SITES[1], start)
        yield f"{SITES[1]} alone, {heads} start", score_of_mean(second)
        yield f"`fedavg`, {heads} start", score_of_mean(first, second)
        yield f"`fedma`, {heads} start", score_of_mean(first, matched(second, first, HIDDEN_LAYERS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    experiment = load_experiment(options.shared / "experiments/street.toml", SETTINGS, Path())
    found = defaultdict(list)
    for seed in range(options.seeds):
        for name, score in scores(experiment, seed):
            print(f"seed {seed}, {name}: {score:.1f}", file=sys.stderr)
            found[name].append(score)
    print("| Model | Target `ap50` |\n|---|---|")
    for name, values in found.items():
        print(f"| {name} | {mean_and_spread(values)} |")


if __name__ == "__main__":
    main()
