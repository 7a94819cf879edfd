"""Real processes on loopback: nginx, a SuperLink and three sites, started as the manual says."""

import csv
import json
import shutil
import ssl
import subprocess
import time
from contextlib import closing

import httpx
import numpy as np
import psutil
import pytest
import tomli_w
from PIL import Image

import fedsilo
from client_app.flower_internals import Control
from client_app.members import Members
from fedsilo import UserError
from fedsilo_core.files import read_toml
from server_app.coordinator.transport import BUNDLE, FleetTransport
from server_app.run_folder import RunFolder
from server_app.runner import run_experiment, undisturbed
from server_app.superlinks import free_port
from tests.support import processes
from tests.support.deployments import Kits
from tests.support.dicoms import write_dicom
from tests.support.processes import living, wait_for
from tests.support.small_captioning import write_captioning_experiment
from tests.support.small_runs import largest_difference, metrics, same_weights

pytestmark = pytest.mark.flower
MARKER = "Zq7Marker"
RAISES_ONCE = """
from pathlib import Path
from fedsilo import SiteHalf
from strategies.fedavg import FedAvg

class Clumsy(FedAvg):
    class Site(SiteHalf):
        def images(self, batch):
            if not (done := Path(__file__).with_suffix(".raised")).exists():
                done.touch()
                raise ValueError(f"{batch.samples[0].path}: {batch.samples[0].report}")
            return batch
"""


class Deployment(Kits):
    def __init__(self, experiment, folder):
        super().__init__(experiment, folder, f"localhost:{free_port()}")
        self.processes = {}
        for name in ("coordinator", *self.sites):
            self.start(name)
        wait_for(lambda: all("connected to" in self.output(site) for site in self.sites))

    def start(self, name):
        with (self.path / f"{name}.out").open("a") as output:
            verb = "site" if name != "coordinator" else name
            self.processes[name] = processes.start(verb, self.path / name, stderr=output)

    def output(self, name):
        return (self.path / f"{name}.out").read_text()

    def command(self, experiment, out, *settings):
        options = ["--coordinator", self.coordinator.path, "--out", out]
        return ["run", experiment, *options, *(f"--set={setting}" for setting in settings)]

    def post(self, path):
        members = self.coordinator.members()
        trust = ssl.create_default_context(cadata=members.ca)
        with httpx.Client(verify=trust, trust_env=False) as client:
            return client.post(f"https://{members.address}", extensions={"target": path.encode()})


@pytest.fixture(scope="module")
def running(hospital_experiment, tmp_path_factory):
    deployment = Deployment(hospital_experiment, tmp_path_factory.mktemp("kits"))
    yield deployment
    started = [*deployment.processes.values()]
    started += [child for process in started for child in process.children(recursive=True)]
    for process in deployment.processes.values():
        process.terminate()
    try:
        assert [process.wait(60) for process in deployment.processes.values()] == [0] * 4
        wait_for(lambda: not living(started), 30)
    finally:
        processes.kill(started)


@pytest.fixture
def deployment(running):
    """A test may edit the sites' files."""
    files = {path: path.read_bytes() for path in running.path.glob("*/site.toml")}
    yield running
    for path, content in files.items():
        path.write_bytes(content)


def test_three_sites_train_a_detector_as_the_simulation_does(deployment, tmp_path):
    file = deployment.experiment
    result = processes.fedsilo(*deployment.command(file, tmp_path / "real", "rounds=1"))
    assert result.returncode == 0, result.stderr
    simulated = fedsilo.run(file, tmp_path / "simulated", {"rounds": 1}, in_process=True)
    assert largest_difference(tmp_path / "real", simulated.folder) < 1e-5
    assert RunFolder(tmp_path / "real").summary()["final"].keys() == simulated.final.keys()
    assert "could not write" not in result.stderr
    for site in deployment.sites:
        assert "update" not in deployment.kinds(site)
        copy = deployment.path / site / "models" / deployment.ledger(site)[-1]["run"]
        assert (copy / "model.safetensors").read_bytes() == (
            tmp_path / "real/model/model.safetensors"
        ).read_bytes()


def test_only_the_front_listens_beyond_the_superlink_and_sites_listen_nowhere(deployment):
    def ports(name):
        family = [deployment.processes[name], *deployment.processes[name].children(recursive=True)]
        found = (c for process in family for c in process.net_connections())
        return {tuple(c.laddr) for c in found if c.status == psutil.CONN_LISTEN}

    inner = int(deployment.coordinator.superlink()[0].rpartition(":")[2])
    outer = deployment.coordinator.members().port
    assert ports("coordinator") == {("127.0.0.1", inner), ("127.0.0.1", outer)}
    assert not any(map(ports, deployment.sites))


@pytest.mark.parametrize(
    "path",
    [
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/get-fab",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/pull-messages/../../control/start-run",
        "/docs",
    ],
)
def test_the_sites_port_passes_nothing_but_the_sites_calls(deployment, path):
    assert deployment.post(path).status_code == 403


def test_flowers_own_commands_are_refused_at_the_sites_port(deployment, tmp_path):
    members = deployment.coordinator.members()
    control = Control(members.address, members.ca)
    key = (deployment.path / "tunnel/site.pub").read_text()
    for attempt in (lambda: control.start_run(BUNDLE), lambda: control.register("x", key)):
        with pytest.raises(Exception, match="HTTP 403"):
            attempt()


def test_an_unknown_key_a_wrong_ca_and_a_revoked_site_are_refused(deployment, tmp_path):
    centre, kit = deployment.coordinator.path, tmp_path / "late"
    fedsilo.join(centre, kit, "late")
    data = read_toml(deployment.path / "tunnel/site.toml") | {"name": "late"}
    (kit / "site.toml").write_text(tomli_w.dumps(data))
    with pytest.raises(UserError, match="does not accept this site's key"):
        fedsilo.site(kit)

    fedsilo.enrol(centre, kit / "site.pub")
    fedsilo.provision(deployment.coordinator.members().address, tmp_path / "other")
    shutil.copy(tmp_path / "other/coordinator/federation.toml", kit)
    with pytest.raises(UserError, match="vouches for"):
        fedsilo.site(kit)

    shutil.copy(centre / "federation.toml", kit)
    wait_for(lambda: "late may connect" in deployment.output("coordinator"))
    late = processes.start("site", kit)
    try:
        assert any("connected to" in line for line in late.stderr)
        fedsilo.revoke(centre, "late")
        assert "has been revoked" in late.communicate(timeout=60)[1]
        assert late.returncode == 2
    finally:
        processes.kill([late])
    assert "late" not in Members.read(centre / "federation.toml").sites


def plant_marker(table):
    """In every file name, report and DICOM header, and in the name of a missing image."""
    with table.open() as file:
        rows = list(csv.DictReader(file))
    for number, row in enumerate(rows):
        pixels = np.asarray(Image.open(table.parent / row["image"]).convert("L"))
        row["image"] = f"{MARKER}-{table.stem}-{number}.dcm"
        patient = {"PatientName": MARKER, "PatientID": f"{MARKER}{table.stem}{number}"}
        write_dicom(table.parent / row["image"], pixels, **patient)
        row["report"] = f"{MARKER} {row['report']}"
    with table.open("w") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows([*rows, rows[0] | {"image": f"{MARKER}-missing.dcm"}])


def test_three_sites_train_a_captioner_and_give_away_no_marker(deployment, tmp_path):
    """The run brings a bundle with altered client code, and each site raises once."""
    file, rule = write_captioning_experiment(tmp_path, train=14, val=12), tmp_path / "rule.py"
    experiment = read_toml(file)
    names = dict(zip(deployment.sites, sorted(experiment["sites"]), strict=True))
    experiment["sites"] = {site: experiment["sites"][name] for site, name in names.items()}
    file.write_text(tomli_w.dumps(experiment))
    rule.write_text(RAISES_ONCE)
    for site, data in experiment["sites"].items():
        for table in data.values():
            plant_marker(tmp_path / table)
        shutil.copy(rule, deployment.path / site)
        deployment.edit(data | {"policy": {"custom-strategies": ["rule.py:Clumsy"]}}, site)

    bundle = BUNDLE | {"client_app/app.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()}
    heard = []

    class Recording(FleetTransport):
        def _packet_of(self, reply, ticket):
            heard.append(reply.content.config_records["fields"].deflate())
            heard.append((packet := super()._packet_of(reply, ticket)).buffer)
            return packet

    kits = Kits.__new__(Kits)
    kits.experiment, kits.coordinator = file, deployment.coordinator
    asked = kits.load(tmp_path / "real", {"strategy": f"{rule}:Clumsy", "faults.deadline": 300})
    transport = Recording(deployment.coordinator, deployment.sites, bundle)
    with undisturbed(), closing(transport):
        run_experiment(asked, RunFolder(tmp_path / "real"), lambda _: transport)

    fedsilo.run(file, tmp_path / "simulated", {"rounds": 1}, in_process=True)
    assert largest_difference(tmp_path / "real", tmp_path / "simulated") < 1e-5
    assert not (tmp_path / "ran").exists()
    assert "the error 'internal'" in (tmp_path / "real/run.log").read_text()
    for site in deployment.sites:
        assert f"ValueError: {tmp_path}" in (
            log := (deployment.path / site / "site.log").read_text()
        )
        assert MARKER in log
    kept = [*deployment.coordinator.path.rglob("*"), *(tmp_path / "real").rglob("*")]
    heard += [path.read_bytes() for path in kept if path.is_file()]
    heard.append(deployment.output("coordinator").encode())
    assert not any(MARKER.lower().encode() in content.lower() for content in heard)


def test_a_run_that_another_account_submits_on_loopback_never_starts(deployment, tmp_path):
    planted = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    control = Control(deployment.coordinator.superlink()[0], deployment.coordinator.members().ca)
    control.start_run(BUNDLE | {"server_app/app.py": planted})
    time.sleep(3)  # Flower's own executor looks every second
    [superlink] = [
        p for p in deployment.processes["coordinator"].children() if "nginx" not in p.name()
    ]
    assert not superlink.children()
    assert not (tmp_path / "ran").exists()


def test_a_run_outlasts_kill_9_of_a_site_of_the_coordinator_and_of_itself(deployment, tmp_path):
    settings = ["rounds=5", "local-steps=6", "seed=1", "report.samples=0"]
    command = deployment.command(deployment.experiment, tmp_path / "broken", *settings)

    def kill_in_round(number, name):
        def is_training():
            assert run.poll() is None, run.stderr.read()
            progress = deployment.path / "tunnel/progress.json"
            at = json.loads(progress.read_text()) if progress.exists() else {}
            return at.get("verb") == "train" and at["round"] >= number

        wait_for(is_training)
        victim = deployment.processes.get(name, run)
        orphans = victim.children(recursive=True)
        processes.kill([victim])
        wait_for(lambda: not living(orphans), 30)

    (deployment.path / "tunnel/progress.json").unlink(missing_ok=True)
    run = processes.start(*command)
    try:
        for number, name in enumerate(["tunnel", "coordinator"], 1):
            kill_in_round(number, name)
            deployment.start(name)
        kill_in_round(4, "the run")
        assert "the coordinator does not answer" in (said := run.stderr.read())
        assert "waiting for harbour, highway, tunnel to connect" in said
    finally:
        processes.kill([run])
    result = processes.fedsilo(*command, stdout=subprocess.DEVNULL)
    assert (result.returncode, "continuing after round" in result.stderr) == (0, True), (
        result.stderr
    )

    unbroken = {"rounds": 5, "seed": 1, "local-steps": 6, "exchange.masking": True}
    fedsilo.run(deployment.experiment, tmp_path / "unbroken", unbroken, in_process=True)
    assert same_weights(tmp_path / "broken", tmp_path / "unbroken")
    assert {row.get("status", "ok") for row in metrics(tmp_path / "broken")} == {"ok"}
