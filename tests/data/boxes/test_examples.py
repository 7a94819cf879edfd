"""The published detection experiments, on a few synthetic scenes in the real data's layout."""

import shutil
from pathlib import Path

import pytest

from client_app.silo import SiloReader
from models.registry import make_task
from server_app.experiment_file import load_experiment
from simulation.arms import Design
from simulation.baselines import design_baselines
from tests.support.box_formats import random_scenes, write_bdd_2018, write_cityscapes, write_kitti

EXAMPLES = Path(__file__).parents[3] / "examples/detection"
METHODS = {
    "fada": ("fada", "none"),
    "fedavg": ("fedavg", "none"),
    "fedpt": ("fedavg", "probabilistic-teacher"),
    "unbiased-teacher": ("fedavg", "unbiased-teacher"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(
        EXAMPLES, tmp_path_factory.mktemp("x") / "detection", ignore=shutil.ignore_patterns("data")
    )
    drives = [
        scene._replace(attributes={"timeofday": "night" if number % 3 else "daytime"})
        for number, scene in enumerate(random_scenes(0, 6))
    ]
    write_kitti(folder / "data/kitti", random_scenes(1, 4))
    for split, city in (("val", "lindau"), ("train", "aachen")):
        scenes = [scene._replace(attributes={"city": city}) for scene in random_scenes(2, 3)]
        write_cityscapes(folder / "data/cityscapes", scenes, split)
        write_bdd_2018(folder / "data/bdd100k", drives, split)
    return folder


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.toml")))
def test_an_example_resolves_and_finds_its_data_for_every_row(folder, name):
    experiment = load_experiment(folder / f"{name}.toml", {}, folder / "out")
    assert (experiment.strategy, experiment.adaptation) == METHODS[name]
    assert (experiment.rounds, experiment.local_steps) == (3, 3000)
    task, target = make_task(experiment.spec), experiment.target
    assert len(task.read(target.test, target.rename).samples) == 2

    trained = {}
    for design in design_baselines([Design({}, experiment)]):
        [site] = design.experiment.training_sites
        silo = SiloReader(task).silo(site, design.experiment.sites[site], target.unlabelled)
        trained[design.name] = len(silo.train.samples)
        assert len(silo.target) == (0 if name == "fedavg" else 2)
        assert not any(hasattr(sample, "boxes") for sample in silo.target)
    oracle = {"oracle": 2} if name == "fedavg" else {}
    assert trained == {"cityscapes alone": 3, "kitti alone": 4, "pooled": 7, **oracle}
