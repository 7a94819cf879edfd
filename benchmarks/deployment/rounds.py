"""A deployed round without training, ours beside stock Flower's FedAvg, on loopback with TLS.

python benchmarks/deployment/rounds.py [--preset tiny]

Both move the same tensors to three sites and back. Ours also passes nginx, checks each reply, asks
for scores, and writes the ledgers and a checkpoint. The first round is left out of both.
"""

import argparse
import contextlib
import datetime
import itertools
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tomli_w

import fedsilo
from benchmarks.timing import Row, print_rows
from fedsilo_core.files import read_toml
from models.roles import moving_keys
from server_app.coordinator import certificates
from server_app.coordinator.kit import CoordinatorKit
from server_app.experiment_file import load_experiment
from server_app.opening import task_with_assets
from server_app.superlinks import QUIET, free_port

HERE, BIN = Path(__file__).resolve().parent, Path(sys.executable).parent
ROUNDS = 3


@contextlib.contextmanager
def started(commands, folder, **variables):
    path = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    with (folder / "processes.log").open("a") as log:
        options = {"stdout": log, "stderr": log, "env": os.environ | QUIET | path | variables}
        running = [psutil.Popen(list(map(str, c)), cwd=folder, **options) for c in commands]
    try:
        yield running
    finally:
        family = [
            child for p in running if p.poll() is None for child in p.children(recursive=True)
        ]
        for process in running + family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def a_round(ends):
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))


def ours(task, settings, kits, sites):
    """Seconds a round, without and with masks."""
    rule = f"{HERE / 'idle_rule.py'}:Idle"
    for site in sites:
        file = read_toml(path := kits / site / "site.toml")
        file["policy"] |= {"payloads": ["update", "masked-update"], "custom-strategies": [rule]}
        # With more patients asked for than it validates on, a site scores nothing.
        file["policy"]["min-patients"] = fedsilo.check(path).sites[site]["val"].patients + 1
        path.write_text(tomli_w.dumps(file))
    commands = [["fedsilo", "site", kits / site] for site in sites]
    seconds = []
    with started([["fedsilo", "coordinator", kits / "coordinator"], *commands], kits):
        for masking in (False, True):
            run = fedsilo.run(
                write_experiment(task, kits),
                kits / f"run-{masking}",
                settings | {"strategy": rule, "exchange.masking": masking},
                coordinator=kits / "coordinator",
            )
            lines = re.findall(
                r"^(\S+ \S+) INFO round \d", (run.folder / "run.log").read_text(), re.M
            )
            seconds.append(a_round([datetime.datetime.fromisoformat(t).timestamp() for t in lines]))
    return seconds


def write_experiment(task, folder):
    classes = load_experiment(f"demo-{task}", {}, folder).classes
    (file := folder / "idle.toml").write_text(tomli_w.dumps({"task": task, "classes": classes}))
    return file


def stock(shapes, kits, sites):
    (folder := kits / "stock").mkdir()
    (app := folder / "app").mkdir()
    kit, port = CoordinatorKit(kits / "coordinator"), free_port()
    (folder / "ca.crt").write_text(ca := kit.members().ca)
    (folder / "tls.crt").write_text(
        certificates.issue(kit.ca_key, ca, "localhost", folder / "tls.key")
    )
    (folder / "shapes.json").write_text(json.dumps(shapes))
    link = {"address": f"127.0.0.1:{port}", "root-certificates": str(folder / "ca.crt")}
    (folder / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": "a", "a": link}}))
    flower = {
        "publisher": "fedsilo",
        "components": {"serverapp": "stock_app:server", "clientapp": "stock_app:client"},
        "config": {"folder": str(folder), "sites": len(sites), "rounds": ROUNDS},
    }
    project = {"project": {"name": "stock", "version": "0"}, "tool": {"flwr": {"app": flower}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    shutil.copy(HERE / "stock_app.py", app)
    superlink = ["flower-superlink", "--port", port, "--ssl-ca-certfile", "ca.crt"]
    superlink += ["--ssl-certfile", "tls.crt", "--ssl-keyfile", "tls.key"]
    node = ["flower-supernode", "--superlink", link["address"], "--root-certificates", "ca.crt"]
    nodes = [[*node, "--port", free_port()] for _ in sites]
    with started([superlink, *nodes], folder, FLWR_HOME=str(folder)):
        while (folder / "processes.log").read_text().count("SuperNode ID") < len(sites):
            time.sleep(0.2)
        with started([["flwr", "run", app, "--stream"]], folder, FLWR_HOME=str(folder)) as [run]:
            run.wait()
    if not (folder / "ends.json").exists():
        raise subprocess.SubprocessError((folder / "processes.log").read_text()[-3000:])
    return a_round(json.loads((folder / "ends.json").read_text()))


def moving_shapes(task, settings, folder):
    file = write_experiment(task, folder)
    built = task_with_assets(load_experiment(file, settings | {"sites.a.train": "."}, folder).spec)
    tensors = (model := built.build()).state_dict()
    return {key: list(tensors[key].shape) or [1] for key in moving_keys(built.roles(model))}


def measure(preset):
    settings = {"preset": preset, "model.pretrained": False, "rounds": ROUNDS, "report.samples": 0}
    for task in ("detection", "captioning"):
        with tempfile.TemporaryDirectory() as temporary:
            kits = Path(temporary)
            fedsilo.provision(f"localhost:{free_port()}", kits, experiment=f"demo-{task}")
            sites = list(CoordinatorKit(kits / "coordinator").members().sites)
            shapes = moving_shapes(task, settings, kits)
            plain, masked = ours(task, settings, kits, sites)
            baseline = stock(shapes, kits, sites)
        millions = sum(map(math.prod, shapes.values())) / 1e6
        yield Row(
            f"A round of {task}: {millions:.1f}M values, {len(shapes)} tensors", plain, baseline
        )
        added = (masked - plain) / millions
        yield Row(f"The same, masked, which adds {added:.3f} s a million", masked, baseline)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="paper")
    print_rows(measure(parser.parse_args().preset))


if __name__ == "__main__":
    main()
