import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import psutil
import pytest

import fedsilo
from server_app.superlinks import QUIET, free_port
from simulation import guardian, stage
from tests.support import processes
from tests.support.processes import BIN, ROOT, living, wait_for
from tests.support.small_runs import same_weights


@pytest.fixture(scope="module")
def in_process(detection_experiment, tmp_path_factory):
    return fedsilo.run(detection_experiment, tmp_path_factory.mktemp("plain"), in_process=True)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the project in which a user has left data and results."""
    folder = tmp_path / "checkout"
    stage.copy_app(folder)
    for name in ("flower.env", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("patients.json", "data/reports.jsonl", "models/notes.md", "old/summary.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text('{"patient": "secret"}')
    (folder / "old/experiment.toml").write_text("secret = 1")
    (folder / "export_patients.py").write_text("secret = 1")
    return folder


@pytest.mark.flower
def test_flower_gives_the_in_process_weights_and_keeps_to_itself(
    detection_experiment, in_process, tmp_path
):
    (home := tmp_path / "home").mkdir()
    (tmp_path / "models.py").write_text("raise SystemExit('the wrong models')")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/__init__.py").write_text("raise SystemExit('the wrong data')")
    run = processes.start("run", detection_experiment, cwd=tmp_path, env=processes.with_home(home))

    wait_for(lambda: list(tmp_path.glob("runs/*/sites/*/progress.json")))
    family = run.children(recursive=True)
    hosts = set()
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            hosts |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
            hosts |= {s.raddr.ip for s in sockets if s.raddr}
    [raylet] = [process.environ() for process in living(family) if process.name() == "raylet"]
    assert QUIET.items() <= raylet.items()
    assert Path(raylet["HOME"], "ray_bootstrap_config.yaml").is_file()

    out, err = run.communicate()
    assert run.returncode == 0, err
    [folder] = tmp_path.glob("runs/*")
    assert "plan: 3 sites on" in err
    assert str(folder) in out
    assert same_weights(folder, in_process.folder)
    assert json.loads((folder / "summary.json").read_text())["final"] == in_process.final
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    assert not living(family)
    assert not Path(raylet["HOME"]).exists()
    assert not list(home.iterdir())


@pytest.mark.flower
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill -9"])
def test_a_stopped_launcher_leaves_no_process(detection_experiment, tmp_path, sent):
    run = processes.start("run", detection_experiment, "--out", tmp_path, "--set", "rounds=999")
    wait_for((tmp_path / "checkpoints").exists)
    family = run.children(recursive=True)
    assert "raylet" in {process.name() for process in living(family)}
    os.killpg(run.pid, sent)
    _, err = run.communicate()
    assert run.returncode != 0
    assert "Traceback" not in err
    if sent == signal.SIGINT:
        assert f"--out {tmp_path}" in err
        assert not living(family)
    wait_for(lambda: not living(family), seconds=20)


@pytest.mark.flower
def test_bare_flwr_run_with_fewer_nodes_than_sites(detection_experiment, in_process, checkout):
    port = free_port()
    environment = processes.with_home(checkout.parent) | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
    }
    command = f""". ./flower.env && flwr run . --stream -c 'experiment="{detection_experiment}"'"""
    try:
        done = subprocess.run(
            ["sh", "-c", command], cwd=checkout, env=environment, capture_output=True, text=True
        )
    finally:  # Flower leaves its SuperLink running
        for found in psutil.net_connections():
            if found.laddr.port == port and found.status == psutil.CONN_LISTEN:
                guardian.end_session(os.getsid(found.pid))
    assert "2 simulated SuperNodes" in done.stdout
    said = re.search(r"the results are in (\S+)", done.stdout)
    assert said, done.stdout + done.stderr
    assert Path(said[1]).parent == checkout / "runs"
    assert same_weights(Path(said[1]), in_process.folder)


def test_the_environment_file_sets_what_the_launcher_sets():
    exported = re.findall(r"^export (\w+)=(\w+)$", (ROOT / "flower.env").read_text(), re.MULTILINE)
    assert dict(exported) == QUIET


def test_the_bundle_holds_code_only(checkout):
    environment = processes.with_home(checkout.parent) | QUIET
    subprocess.run([BIN / "flwr", "build"], cwd=checkout, env=environment, check=True)
    with zipfile.ZipFile(next(checkout.glob("*.fab"))) as bundle:
        names = set(bundle.namelist())
    code = {path.relative_to(checkout).as_posix() for path in checkout.glob("*/**/*.py")}
    assert "data/dataset.py" in code
    assert names == code | {"pyproject.toml", ".info/CONTENT"}


@pytest.mark.flower
def test_a_wheel_holds_code_only_and_runs_by_itself(
    detection_experiment, in_process, checkout, tmp_path
):
    subprocess.run([BIN / "python", "-m", "build", "--no-isolation", checkout], check=True)
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as wheel:
        others = [n for n in wheel.namelist() if not n.endswith(".py") and "dist-info" not in n]
        wheel.extractall(tmp_path / "site")
    assert others == ["simulation/pyproject.toml"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = processes.fedsilo(
        "run", detection_experiment, "--out", tmp_path / "run", env=environment
    )
    assert done.returncode == 0, done.stderr
    assert same_weights(tmp_path / "run", in_process.folder)
