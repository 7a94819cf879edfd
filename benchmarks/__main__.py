"""Runs the benchmarks of speed, each in a process of its own. Use an idle machine.

python -m benchmarks SHARED [NAME…]

SHARED holds the real data, the experiments and the baselines' scripts. Each benchmark prints ours,
its baseline and the ratio, from the same run. On a machine with a GPU, the steps run there.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path


def commands(shared: Path, scratch: Path) -> dict[str, list[object]]:
    return {
        "detector": ["detector_step.py", "--baselines", shared / "baselines", "--memory"],
        "captioner": ["captioner_step.py"],
        "street": ["street.py", shared, "--out", scratch / "street"],
        "verbs": ["verbs.py", shared, scratch / "street"],
        "round": ["round_overhead.py"],
        "deployment": ["deployment/rounds.py"],
        "aggregation": ["aggregation.py"],
        "indexing": ["indexing.py", scratch, "--stock"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(commands(Path(), Path()))}")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        known = commands(options.shared.resolve(), Path(scratch))
        chosen = set(options.names or known)
        if unknown := chosen - known.keys():
            parser.error(f"there is no benchmark '{min(unknown)}'")
        if "verbs" in chosen:
            chosen.add("street")  # for its model
        for name in filter(chosen.__contains__, known):
            print(f"\n## {name}\n", flush=True)
            script, *arguments = known[name]
            command = [sys.executable, Path(__file__).parent / str(script), *arguments]
            subprocess.run(list(map(str, command)), check=True)


if __name__ == "__main__":
    main()
