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

CONNECTION = "fedsilo"
# Otherwise glibc gives each step's activations back to the system, and faults them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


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


def private_environment(folder: Path, port: int) -> dict[str, str]:
    """Flower and Ray get a home of their own in `folder`; the model cache stays the user's.

    Ray asks cloud metadata addresses about the machine unless its home has a cluster file.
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
        **_KEEP_FREED_MEMORY,
        **inherited,
        **QUIET,
        "HOME": str(home),
        "FLWR_HOME": str(home / ".flwr"),
        "RAY_TMPDIR": str(folder),
        "PATH": os.pathsep.join([*programs, os.environ.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in search),
        "PYTHONUSERBASE": sysconfig.get_config_var("userbase"),
        "no_proxy": ",".join(filter(None, direct)),
    }
