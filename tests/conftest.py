import os
from pathlib import Path

import pytest
import torch

from tests.support import small_captioning, small_runs


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `data/` and `experiments/` of real images."""
    if not os.environ.get("FEDSILO_SHARED"):
        pytest.skip("FEDSILO_SHARED does not name a folder of real data")
    return Path(os.environ["FEDSILO_SHARED"]).resolve()


@pytest.fixture(scope="session")
def detection_experiment(tmp_path_factory):
    """The file of a tiny detection experiment: three sites, a target, two rounds."""
    return small_runs.write_detection_experiment(tmp_path_factory.mktemp("detection"))


@pytest.fixture(scope="session")
def captioning_experiment(tmp_path_factory):
    return small_captioning.write_captioning_experiment(tmp_path_factory.mktemp("captioning"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def hospital_experiment(tmp_path_factory):
    """Like `detection_experiment`, with enough images for a deployed site's default policy."""
    return small_runs.write_detection_experiment(tmp_path_factory.mktemp("hospitals"), 10, 10)


@pytest.fixture
def kits(hospital_experiment, tmp_path):
    from tests.support.deployments import Kits  # imports the whole server

    return Kits(hospital_experiment, tmp_path / "kits")
