"""A private place to run Flower from: a clean copy of the app, and a quiet environment."""

import os
import shutil
import sys
import sysconfig
import tomllib
from pathlib import Path

import tomli_w

from fedsilo_core.digest import ROOT
from server_app.superlinks import QUIET
from simulation.machine import VISIBLE_GPUS, allotted_gpus

CONNECTION = "fedsilo"
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
"""The variables that size the thread pools of PyTorch, NumPy, the tokenizer and the box scores."""
_BRISK = {
    # Flower's workers have an environment of their own, so those started ahead are never used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # At Ray's 15, any other process takes a core from one thread, and the rest wait for it.
    "RAY_worker_niceness": "0",
}
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def copy_app(folder: Path) -> None:
    """The installed code alone, so that no file of the user's can shadow it or travel with it."""
    checkout = ROOT / "pyproject.toml"
    project = checkout if (ROOT / "flower.env").exists() else ROOT / "simulation/pyproject.toml"
    folder.mkdir()
    shutil.copy(project, folder)
    for pattern in tomllib.loads(project.read_text("utf-8"))["tool"]["flwr"]["app"]["fab-include"]:
        for source in ROOT.glob(pattern.lstrip("/")):
            copy = folder / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)


def quiet_environment(*, own_ray: bool) -> dict[str, str]:
    """An existing cluster must reach this machine, so only our own Ray is kept on loopback."""
    return {name: value for name, value in QUIET.items() if own_ray or name != _LOOPBACK_ONLY}


def private_environment(folder: Path, port: int, *, own_ray: bool) -> dict[str, str]:
    """Flower and Ray get a home of their own in `folder`; the model cache stays the user's.

    Ray asks cloud metadata addresses about the machine unless its home has a cluster file. A
    driver of an existing cluster does not, and may need the token in the user's home.
    """
    home = folder / "home"
    (home / ".flwr").mkdir(parents=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    connection = {"address": f"127.0.0.1:{port}", "insecure": True}
    config = {"superlink": {"default": CONNECTION, CONNECTION: connection}}
    (home / ".flwr/config.toml").write_text(tomli_w.dumps(config))

    # Flower's own settings and Ray's address could point at something that is not ours.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FLWR_", "RAY_ADDRESS"))}
    search = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    programs = [sysconfig.get_path("scripts"), str(Path(sys.executable).parent)]
    direct = ["127.0.0.1,localhost", os.environ.get("no_proxy"), os.environ.get("NO_PROXY")]
    return {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),
        **_BRISK,
        **inherited,
        **quiet_environment(own_ray=own_ray),
        **({"HOME": str(home), "RAY_TMPDIR": str(folder)} if own_ray else {}),
        **({} if (gpus := allotted_gpus()) is None else {VISIBLE_GPUS: gpus}),
        "FLWR_HOME": str(home / ".flwr"),
        "PATH": os.pathsep.join([*programs, os.environ.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in search),
        "PYTHONUSERBASE": sysconfig.get_config_var("userbase"),
        "no_proxy": ",".join(filter(None, direct)),
    }
