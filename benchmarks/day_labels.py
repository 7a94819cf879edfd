"""What real labels by day would gain on the street cameras: a yardstick for learning without them.

python benchmarks/day_labels.py SHARED OUT

The day target has labels for its test images only. So half of those join as a fourth site and the
other half is scored, and then the halves swap. OUT is that of `accuracy.py`, whose first seed is
scored on the same halves.
"""

import argparse
import json
from pathlib import Path

import fedsilo
from benchmarks.accuracy import QUICK


def write_halves(test: Path, out: Path) -> list[Path]:
    """The frames of one drive stay together."""
    whole, files = json.loads(test.read_text()), [out / f"half-{n}.json" for n in (0, 1)]
    drives = sorted({image["group"] for image in whole["images"]})
    out.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files):
        images = {
            image["id"]: image | {"file_name": str(test.parent / image["file_name"])}
            for image in whole["images"]
            if image["group"] in drives[number::2]
        }
        boxes = [box for box in whole["annotations"] if box["image_id"] in images]
        file.write_text(json.dumps(whole | {"images": [*images.values()], "annotations": boxes}))
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    shared, out = options.shared.resolve(), options.out.resolve() / "day"
    halves = write_halves(shared / "data/street/day/test.json", out)
    earlier = [out / arm / "runs/default/seed-0" for arm in ("none", "default")]
    print(
        "| Scored | No adaptation | The default | With the other half's labels |",
        "|---" * 4 + "|",
        sep="\n",
    )
    for scored, taught in (halves, halves[::-1]):
        settings = {"adaptation": "none", "sites.day.train": taught, "target.test": scored}
        run = out / f"labels-of-{taught.stem}"
        fedsilo.run(shared / "experiments/street.toml", run, QUICK | settings)
        scores = (fedsilo.evaluate(model, scored)["ap50"] for model in [*earlier, run])
        print(f"| {scored.stem} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


if __name__ == "__main__":
    main()
