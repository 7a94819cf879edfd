"""Target AP50 on the street cameras and on each blood-smear laboratory in turn.

python benchmarks/accuracy.py SHARED OUT [--only street|cells] [--seeds 3]

Every arm has the same steps and initial models. The same command continues in OUT.
"""

import argparse
import json
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any

import tomli_w

import fedsilo
from benchmarks.timing import mean_and_spread, results_of

LABORATORIES = ("bccd", "pbc", "raabin")
QUICK = {
    "resources.cpus-per-client": 1,
    "report.score-every": 1000,
    "report.cross-site": False,
    "report.samples": 0,
}
PUBLISHED = {"training.restyle": 0, "training.target-mask": 0, "training.target-background": False}


def show(name: str, experiment: Path, out: Path, settings: dict[str, Any], **options: Any) -> None:
    found = defaultdict(list)
    for run in results_of(fedsilo.compare(experiment, {}, out, QUICK | settings, **options)):
        summary = json.loads((out / run["folder"] / "summary.json").read_text())
        found[run["baseline"] or name].append(summary["final"]["target"])
    for arm, seeds in found.items():
        means = (mean_and_spread([seed[key] for seed in seeds]) for key in ("ap50", "ap50_voc"))
        each = ", ".join(f"{seed['ap50']:.1f}" for seed in seeds)
        print(f"| {out.parent.name} | {arm} | {' | '.join(means)} | {each} |", flush=True)


def cells_with_target(target: str, shared: Path, out: Path) -> Path:
    def folder(laboratory: str, split: str) -> str:
        return str(shared / "data/cells" / laboratory / "images" / split)

    values = tomllib.loads((shared / "experiments/cells.toml").read_text())
    values["target"] = {"unlabelled": folder(target, "train"), "test": folder(target, "val")}
    values["sites"] = {
        name: {split: folder(name, split) for split in ("train", "val")}
        for name in LABORATORIES
        if name != target
    }
    out.mkdir(parents=True, exist_ok=True)
    (file := out / "experiment.toml").write_text(tomli_w.dumps(values))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=["street", "cells"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    shared, seeds = options.shared.resolve(), options.seeds
    print("| Target | Arm | `ap50` | `ap50_voc` | By seed |\n|---|---|---|---|---|")
    if options.only != "cells":
        street, out = shared / "experiments/street.toml", options.out / "day"
        show("no adaptation", street, out / "none", {"adaptation": "none"}, seeds=seeds)
        show("the published losses", street, out / "published", PUBLISHED, seeds=seeds)
        show("the default", street, out / "default", {}, seeds=seeds, baselines=True)
    for target in LABORATORIES * (options.only != "street"):
        cells = cells_with_target(target, shared, out := options.out / target)
        show("no adaptation", cells, out / "none", {"adaptation": "none"}, seeds=seeds)
        show("the default", cells, out / "default", {}, seeds=seeds)


if __name__ == "__main__":
    main()
