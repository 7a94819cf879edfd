"""Every verb, through the command line and through Python, on a small and a large input.

python benchmarks/verbs.py SHARED MODEL

MODEL is a `small` detector of cars, such as that of `street.py --out`. A command's time includes
its start. Python's is that of the call, in a process that has imported fedsilo. Where stock parts
can do the job, they are timed too: the plain loop's detector, and pycocotools with Pillow.
"""

# ruff: noqa: B023 - each case runs before the next is made

import argparse
import contextlib
import itertools
import math
import runpy
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from PIL import Image

import fedsilo
from benchmarks.timing import FEDSILO

SHORT = {"rounds": 1, "local-steps": 2}
Case = tuple[str, list[object], Callable[[], object] | None, Callable[[], object] | None]


def seconds(work: Callable[[], object] | None) -> float:
    started = time.perf_counter()
    if work is None:
        return math.nan
    work()
    return time.perf_counter() - started


def cases(shared: Path, model: Path, folder: Path) -> Iterator[Case]:
    """A name, the command's arguments, the same in Python, and the same from stock parts."""
    numbers, street = itertools.count(), shared / "data/street"
    plain = runpy.run_path(str(shared / "baselines/plain_fedavg.py"))
    short = [f"--set={key}={value}" for key, value in SHORT.items()]

    def new() -> Path:
        return folder / str(next(numbers))

    def make_a_mistake() -> None:
        with contextlib.suppress(fedsilo.UserError):
            fedsilo.run(cells, new(), {"training.learning-rat": 1})

    def stock_check(*labels: Path) -> None:
        for cars in map(plain["Cars"], labels):
            for entry in cars.coco.imgs.values():
                Image.open(cars.root / entry["file_name"]).load()
        for image in (street / "day/unlabelled").iterdir():
            Image.open(image).load()

    @torch.no_grad()
    def stock_predict(images: list[Path]) -> None:
        detector = plain["build_detector"]().eval()
        for image in images:
            detector([plain["decode_image"](str(image), "RGB") / 255])

    cells, chest, cameras = (shared / f"experiments/{n}.toml" for n in ("cells", "chest", "street"))
    yield "--help", ["--help"], None, None
    yield "a mistake", ["run", cells, "--set=training.learning-rat=1"], make_a_mistake, None
    yield "check, chest", ["check", chest], lambda: fedsilo.check(chest, sheet=f"{new()}.png"), None
    yield (
        "check, street",
        ["check", cameras],
        lambda: fedsilo.check(cameras, sheet=f"{new()}.png"),
        lambda: stock_check(*street.glob("*/*.json")),
    )
    for name, file in {"the demo": "demo-detection", "cells": cells}.items():
        yield (
            f"run, 2 steps, {name}",
            ["run", file, *short],
            lambda: fedsilo.run(file, new(), SHORT),
            None,
        )
    for seeds in (1, 3):
        yield (
            f"compare, {2 * seeds} such demos",
            [
                "compare",
                "demo-detection",
                "--vary=strategy=fedavg,fedprox",
                f"--seeds={seeds}",
                *short,
            ],
            lambda: fedsilo.compare(
                "demo-detection", {"strategy": ["fedavg", "fedprox"]}, new(), SHORT, seeds=seeds
            ),
            None,
        )
    unseen = sorted((street / "day/unlabelled").iterdir())
    for images in (unseen[:1], unseen[:100]):
        yield (
            f"predict, {len(images)} images",
            ["predict", model, *images],
            lambda: fedsilo.predict(model, images),
            lambda: stock_predict(images),
        )
    for labels in (street / "night/val.json", street / "night/train.json"):
        cars = plain["Cars"](labels)
        yield (
            f"evaluate, {len(cars.ids)} images",
            ["evaluate", model, labels],
            lambda: fedsilo.evaluate(model, labels),
            lambda: plain["ap50"](plain["build_detector"](), plain["Cars"](labels)),
        )
    for images in (unseen[:1], unseen[1:4]):
        yield (
            f"explain, {len(images)} images",
            ["explain", model, *images, "--out", new()],
            lambda: fedsilo.explain(model, images, new()),
            None,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("model", type=Path)
    options = parser.parse_args()
    for name in fedsilo.__all__:
        getattr(fedsilo, name)
    print("| Verb | Command, s | Python, s | Stock parts, s | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        found = cases(options.shared.resolve(), options.model.resolve(), Path(folder))
        for name, arguments, call, stock in found:
            started = time.perf_counter()
            done = subprocess.run([FEDSILO, *map(str, arguments)], cwd=folder, capture_output=True)
            command = time.perf_counter() - started
            assert done.returncode == 2 * ("mistake" in name), done.stderr.decode()
            ours, baseline = seconds(call), seconds(stock)
            figures = (
                f"{x:.2f}".replace("nan", "") for x in (command, ours, baseline, baseline / ours)
            )
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
