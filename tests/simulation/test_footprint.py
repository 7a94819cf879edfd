from os.path import basename

import psutil
import pytest

from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import check_format
from models.detector import learner
from models.registry import task_class
from server_app.experiment_file import load_experiment
from simulation import footprint
from simulation.child import in_child
from simulation.footprint import Footprint, measure, measured


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_the_trial_reaches_the_teacher(detection_experiment, tmp_path, monkeypatch):
    """A made-up GPU, on which the teacher takes 10 GiB and all else 1."""
    peaks = []
    monkeypatch.setattr(learner.Teacher, "follow", lambda *_: peaks.append(10))
    monkeypatch.setattr(footprint, "_gpu_peak", lambda: (max(peaks, default=1), peaks.clear())[0])
    settings = {"rounds": 100, "training.burn-in": 1.0}
    found = measured([load_experiment(detection_experiment, settings, tmp_path)], "here", measure)
    assert (found.client, found.server) == pytest.approx((12.6, 1.8))
    assert found.host > psutil.Process().memory_info().rss / 2**30


def test_a_captioner_is_measured_on_its_device(captioning_experiment, tmp_path, device):
    settings = {"resources.device": device.type}
    found = measured([load_experiment(captioning_experiment, settings, tmp_path)], "here", measure)
    assert (found.client > 0) == (found.server > 0) == (device.type == "cuda")


def test_only_what_can_change_the_memory_is_measured_again(detection_experiment, tmp_path):
    calls = []

    def ask(*changes, place="here"):
        experiments = [load_experiment(detection_experiment, c, tmp_path) for c in changes]
        return measured(experiments, place, lambda trials: calls.append(len(trials)) or [1, 2, 3])

    assert ask({}, {"seed": 1}) == ask({"rounds": 9}) == Footprint(1, 2, 3)
    assert calls == [1]
    ask({}, {"batch-size": 3})
    ask({}, place="there")
    assert calls == [1, 2, 1]


def test_a_failed_trial_gives_no_figure(detection_experiment, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(task_class("detection"), "learner", out_of_memory)
    assert measured([load_experiment(detection_experiment, {}, tmp_path)], "here", measure) is None


def test_a_child_gives_its_result_or_its_failure():
    assert in_child(basename, "a/b") == "b"
    with pytest.raises(RunFailed, match="TypeError"):
        in_child(basename, 1)
    with pytest.raises(UserError, match="some file"):
        in_child(check_format, 99, "some file")
