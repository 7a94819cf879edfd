"""Wall time to a target AP50 of 31.3 on the street cameras, ours beside a plain FedAvg loop.

python benchmarks/street.py SHARED [--out DIR]

SHARED holds `experiments/street.toml` and `baselines/plain_fedavg.py`. Each is run as a user would
run it, and timed from its start until it prints a round that reaches the mark.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import FEDSILO, Row, print_rows

MARK = 31.3


def timed_rounds(command: list[object], score: str) -> tuple[float, float]:
    """Seconds until the mark, and until the end."""
    started, reached = time.perf_counter(), math.nan
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes) as process:
        for line in process.stdout:
            if found := re.search(score, line):
                seconds = time.perf_counter() - started
                print(f"{seconds:6.0f} s  {line.strip()}", file=sys.stderr, flush=True)
                if math.isnan(reached) and float(found[1]) >= MARK:
                    reached = seconds
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return reached, time.perf_counter() - started


def measure(shared: Path, out: Path) -> list[Row]:
    command = [FEDSILO, "run", shared / "experiments/street.toml", "--out", out]
    ours = timed_rounds(command, r"^round .* target ([\d.]+)")
    plain = timed_rounds([sys.executable, shared / "baselines/plain_fedavg.py"], r"AP50 ([\d.]+)")
    return [
        Row(f"Street, to {MARK} AP50", ours[0], plain[0]),
        Row("Street, all rounds", ours[1], plain[1]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("--out", type=Path, help="a new folder, to keep our run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_rows(measure(options.shared, options.out or Path(folder, "run")))


if __name__ == "__main__":
    main()
