"""Real processes die, and the run still ends with the weights of an unbroken one."""

import contextlib
import random
import shutil
import statistics
import time

import psutil
import pytest

import fedsilo
from tests.support import processes
from tests.support.processes import living, wait_for
from tests.support.small_runs import metrics, same_weights

pytestmark = pytest.mark.flower
LENGTH = {"rounds": 14, "local-steps": 2}
TEACHER = {"training.burn-in": 0.1}


def command(file, out, settings):
    pairs = (f"--set={key}={str(value).lower()}" for key, value in settings.items())
    return ["run", file, "--out", out, *pairs]


def rounds_done(out):
    return max((int(path.stem[6:]) for path in out.glob("checkpoints/*.checkpoint")), default=0)


def named(run, text):
    found = []
    for process in run.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * any(text in word for word in process.cmdline()[:2])
    return found


@pytest.mark.parametrize(
    ("task", "settings", "kills"),
    [
        ("detection", TEACHER | {"strategy": "scaffold"}, 2),
        pytest.param("detection", TEACHER | {"strategy": "fedavg"}, 4, marks=pytest.mark.slow),
        pytest.param("detection", TEACHER | {"strategy": "fada"}, 4, marks=pytest.mark.slow),
        pytest.param("captioning", {"strategy": "fedadam"}, 4, marks=pytest.mark.slow),
        pytest.param("captioning", {"strategy": "scaffold"}, 3, marks=pytest.mark.slow),
        pytest.param("captioning", {"strategy": "fada"}, 3, marks=pytest.mark.slow),
    ],
    ids=lambda value: value["strategy"] if isinstance(value, dict) else str(value),
)
def test_kill_9_at_random_moments(request, tmp_path, task, settings, kills):
    file, settings = request.getfixturevalue(f"{task}_experiment"), LENGTH | settings
    luck, out = random.Random(request.node.name), tmp_path / "broken"
    for kill in range(kills):
        before = rounds_done(out)
        run = processes.start(*command(file, out, settings))
        if kill == 2:  # somewhere in the start-up
            time.sleep(luck.uniform(2, 10))
        else:
            wait_for(lambda: rounds_done(out) > before or run.poll() is not None)  # noqa: B023
            time.sleep(luck.uniform(0, 0.9))
        assert run.poll() is None, run.communicate()
        family = [run, *run.children(recursive=True)]
        leftovers = {p.cmdline()[3] for p in family[1:2]}  # the guardian's folder
        processes.kill(family)
        run.communicate()
        for folder in leftovers:
            shutil.rmtree(folder)
        assert before <= rounds_done(out) < settings["rounds"]
    done = processes.fedsilo(*command(file, out, settings))
    assert done.returncode == 0, done.stderr
    fedsilo.run(file, tmp_path / "unbroken", settings, in_process=True)
    assert same_weights(out, tmp_path / "unbroken")
    assert len(metrics(out)) == len(metrics(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    "victim",
    [
        "ray::ClientAppActor",
        pytest.param("flwr-simulation", marks=pytest.mark.slow),
        pytest.param("flower-superlink", marks=pytest.mark.slow),
    ],
)
def test_the_launcher_resubmits_and_resumes(detection_experiment, tmp_path, victim):
    settings = TEACHER | {"strategy": "scaffold", "rounds": 6}
    run = processes.start(*command(detection_experiment, tmp_path / "a", settings))
    wait_for(lambda: rounds_done(tmp_path / "a"))
    family, victims = run.children(recursive=True), named(run, victim)
    assert victims
    processes.kill(victims)
    _, err = run.communicate()
    assert run.returncode == 0, err
    assert "starting Ray again" in err
    assert "continuing after round" in err
    assert not living(family)
    fedsilo.run(detection_experiment, tmp_path / "b", settings, in_process=True)
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_memory_and_disk_are_flat_over_100_rounds_of_20_sites(detection_experiment, tmp_path):
    data = detection_experiment.parent / "scenes/highway/train.json"
    settings = {"rounds": 100, "local-steps": 1, "batch-size": 1, "strategy": "scaffold"}
    arguments = command(detection_experiment, tmp_path, settings | {"adaptation": "none"})
    arguments += [f"--set=sites.extra{n}.train={data}" for n in range(17)]
    run = processes.start(*arguments)
    memory, disk = {}, {}
    for number in range(5, 100, 5):
        wait_for(lambda: rounds_done(tmp_path) >= number)  # noqa: B023
        memory[number] = disk[number] = 0
        for process in [run, *run.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                memory[number] += process.memory_full_info().uss / 2**20
        for file in tmp_path.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                disk[number] += file.stat().st_size / 2**20
    _, err = run.communicate()
    assert run.returncode == 0, err
    for name, mib in {"memory": memory, "disk": disk}.items():
        early, late = (statistics.median(mib[n] for n in at) for at in ((10, 15, 20), (85, 90, 95)))
        print(f"{name}: {early:.0f} MiB in rounds 10 to 20, {late:.0f} MiB in rounds 85 to 95")
        assert late < 1.05 * early
