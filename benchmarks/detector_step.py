"""The `paper` detector's teacher-student step, ours beside one of stock torchvision parts.

python benchmarks/detector_step.py --baselines DIR [--device cpu] [--cpu-time] [--memory]

DIR holds a `detector_step.py` with `torchvision_step` and `floor_step`; the floor is the step's
convolutions and linear layers alone. Weights are random and images synthetic. Ours is a step of the
sites' own loop, and decodes, resizes and augments PNG files that it has not seen; the baselines'
inputs lie ready on the device. A GPU takes the published batch, and a CPU one image of half the
published sides.
"""

import argparse
import itertools
import runpy
import statistics
import tempfile
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import Row, Timer, print_rows
from client_app.local_loop import train_round
from data.boxes.index import BoxSample
from data.dataset import Dataset
from fedsilo_core.hardware import Precision, choose_device
from models.detector import roi_align
from models.detector.learner import PROBABILISTIC
from models.detector.settings import PRESETS
from models.detector.task import Detection
from models.task import TaskSpec
from strategies.base import SiteHalf, Workspace

PAPER = PRESETS["paper"]
PUBLISHED_SIDE, FILE_SCALE = 600, 2048 / 1200  # Cityscapes' files are that much larger
BOXES_AN_IMAGE, WARM_UPS = 10, 2


def write_samples(folder: Path, count: int, side: int) -> list[BoxSample]:
    """Blurred noise, which takes about as long to decode as a photograph."""
    luck, height = np.random.default_rng(0), round(side * FILE_SCALE)
    size = (2 * height, height)
    noise = luck.integers(256, size=(height // 8, height // 4, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(folder / "image.png", compress_level=1)
    samples = []
    for number in range(count):
        (path := folder / f"{number}.png").hardlink_to(folder / "image.png")
        corners, extents = luck.random((2, BOXES_AN_IMAGE, 2))
        boxes = np.hstack([0.7 * corners, 0.7 * corners + 0.05 + 0.25 * extents]) * (size * 2)
        labels = np.zeros(BOXES_AN_IMAGE, np.int64)
        samples.append(BoxSample(path, "", *size, boxes.astype(np.float32), labels, labels > 0))
    return samples


def workspace(
    device: torch.device, batch: int, side: int, steps: int, precision: Precision = "auto"
) -> Workspace:
    torch.manual_seed(0)
    spec = TaskSpec(
        task="detection",
        classes=("car",),
        adaptation=PROBABILISTIC,
        model=PAPER["model"] | {"short-side": side},
        training=PAPER["training"] | {"burn-in": 0, "schedule-steps": 9000},
    )
    task = Detection(spec)
    model = task.build().to(device).train()
    return Workspace(task, model, task.roles(model), [], 0, batch, steps, precision)


def train(work: Workspace, each_step: Callable[[int], object] = lambda _: None) -> None:
    count, side = work.batch_size * work.local_steps, work.task.spec.model["short-side"]
    with tempfile.TemporaryDirectory() as folder:
        samples = write_samples(Path(folder), 2 * count, side)
        work = replace(work, target=samples[count:])
        half, learner = SiteHalf(None, work, {}, {}), work.task.learner(work.model, Dataset())
        with mock.patch.object(half, "gradients", each_step):
            train_round(work, learner, half, "site", samples[:count], 1, lambda *_: None)


def our_seconds(timer: Timer, batch: int, side: int, repeats: int) -> float:
    """The median from one step's gradients to the next's. A last step keeps decoding going."""
    marks: list[float] = []

    def mark(step: int) -> None:
        if timer.device.type == "cuda":
            torch.cuda.synchronize()
        marks.append(timer.clock())

    train(workspace(timer.device, batch, side, WARM_UPS + repeats + 1), mark)
    return statistics.median(b - a for a, b in itertools.pairwise(marks[WARM_UPS - 1 : -1]))


class ActivationPeak(TorchDispatchMode):
    """The most bytes that new tensors hold at once, except those shaped like weights."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._shapes = {tuple(sorted(weight.shape)) for weight in weights}
        self._alive: dict[int, int] = {}
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tuple(sorted(tensor.shape)) not in self._shapes:
                storage = tensor.untyped_storage()
                if id(storage) not in self._alive:
                    self._alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self._alive.pop, id(storage))
        self.bytes = max(self.bytes, sum(self._alive.values()))
        return result


def estimated_gib(precision: Precision) -> tuple[float, float]:
    """A GPU's need: that of the weights, and that of each image of the micro-batch.

    From one image's step on the CPU, with a GPU's form of RoIAlign. The weights count six times:
    student, teacher, gradient, its latest part, momentum, and the copies in bfloat16. A GPU's
    workspaces and its allocator's slack do not count.
    """
    work = workspace(torch.device("cpu"), 1, PUBLISHED_SIDE, 1, precision)
    weights = [parameter.detach() for parameter in work.model.parameters()]
    as_on_a_gpu = mock.patch.object(roi_align, "sparse_sums", roi_align.dense_products)
    with as_on_a_gpu, ActivationPeak(weights) as peak:
        train(work)
    return 6 * sum(weight.nbytes for weight in weights) / 2**30, peak.bytes / 2**30


def measure(
    baselines: Path,
    device: torch.device | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Row]:
    timer = Timer(device or choose_device(), clock)
    on_gpu = timer.device.type == "cuda"
    batch, side, repeats = (PAPER["batch-size"], PUBLISHED_SIDE, 10) if on_gpu else (1, 300, 3)
    script = runpy.run_path(str(baselines / "detector_step.py"))
    shape = (batch, side, 2 * side, timer.device.type)
    cases = {
        "stock": lambda: script["torchvision_step"](*shape, amp=False),
        "amp": lambda: script["torchvision_step"](*shape, amp=True),
        "the floor": lambda: script["floor_step"](*shape, compiled=False),
    }
    timer.peak_gib()
    ours, our_peak = our_seconds(timer, batch, side, repeats), timer.peak_gib()
    rows = []
    for case, make in cases.items():
        name = f"Teacher-student step, batch {batch} of {side} × {2 * side}, against {case}"
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            rows.append(Row(name, ours, timer(make(), WARM_UPS, repeats)))
        if on_gpu:
            rows.append(Row(f"{name}: peak GiB", our_peak, timer.peak_gib()))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baselines", type=Path, metavar="DIR")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--memory", action="store_true", help="estimate a GPU's need on the CPU")
    options = parser.parse_args()
    if not (options.baselines or options.memory):
        parser.error("give --baselines, --memory or both")
    if options.baselines:
        device = choose_device(options.device)
        clock = time.process_time if options.cpu_time else time.perf_counter
        print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
        print_rows(measure(options.baselines, device, clock))
    for precision in ("bfloat16", "float32") if options.memory else ():
        fixed, an_image = estimated_gib(precision)
        total = fixed + PAPER["batch-size"] * an_image
        print(f"{precision}: an estimated {fixed:.1f} + {an_image:.2f} an image = {total:.1f} GiB")


if __name__ == "__main__":
    main()
