import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import fedsilo
from client_app.silo import SiloReader
from data.dataset import Dataset
from data.partition import Split, split_into_silos
from data.reports import ReportSample
from data.synthetic import scenes
from fedsilo_core.errors import UserError
from models.registry import make_task
from server_app.experiment_file import load_experiment


def patients(count, first=0, hospital=lambda patient, image: "a"):
    """One to three images each; every other patient is normal."""
    return Dataset(
        [
            ReportSample(
                Path(f"{patient}-{image}.png"),
                f"patient {patient}",
                "text",
                patient % 2 == 0,
                attributes={"hospital": hospital(patient, image)},
            )
            for patient in range(first, first + count)
            for image in range(1 + patient % 3)
        ]
    )


def names(parts):
    return {
        silo: [sorted(s.path.name for s in half.samples) if half else [] for half in halves]
        for silo, halves in parts.items()
    }


SPLITS = [
    Split(sites=7),
    Split(method="dirichlet", sites=7, alpha=0.01),
    Split(method="dirichlet", sites=7, column="hospital"),
    Split(method="column", column="Hospital"),
]


@pytest.mark.parametrize("split", SPLITS)
def test_every_image_has_one_place_and_no_patient_is_cut(split):
    whole = patients(60, hospital=lambda patient, image: "abc"[(patient + image // 2) % 3])
    parts = split_into_silos(whole, None, split)
    halves = [half for pair in parts.values() for half in pair if half]
    assert Counter(s.path for h in halves for s in h.samples) == Counter(
        s.path for s in whole.samples
    )
    assert sum(len({s.group for s in half.samples}) for half in halves) == 60
    assert len(parts) == (split.sites or 3)
    assert all(train.counts["images"] == len(train.samples) > 0 for train, _ in parts.values())

    assert names(split_into_silos(Dataset(whole.samples[::-1]), None, split)) == names(parts)
    assert names(split_into_silos(whole, None, split.model_copy(update={"seed": 1}))) != names(
        parts
    )


def test_even_silos_differ_by_one_image_at_most():
    parts = split_into_silos(patients(100), None, Split(sites=6, val_share=0.0))
    sizes = [len(train.samples) for train, _ in parts.values()]
    assert max(sizes) - min(sizes) <= 1
    assert all(val is None for _, val in parts.values())


def test_alpha_sets_the_skew_and_validation_follows_it():
    def normal_shares(alpha):
        split = Split(method="dirichlet", sites=4, alpha=alpha)
        parts = split_into_silos(patients(900), patients(900, first=900), split)
        return np.array(
            [
                [np.mean([s.normal for s in half.samples]) for half in pair]
                for pair in parts.values()
            ]
        )

    skewed = normal_shares(0.5)
    assert skewed[:, 0].std() > 0.15 > 0.03 > normal_shares(1000.0)[:, 0].std()
    assert skewed[:, 1] == pytest.approx(skewed[:, 0], abs=0.1)


def test_as_many_silos_as_patients_and_no_more():
    split = Split(method="dirichlet", sites=9, alpha=0.01)
    parts = split_into_silos(patients(9), None, split)
    assert [len({s.group for s in train.samples}) for train, _ in parts.values()] == [1] * 9
    with pytest.raises(UserError, match=r"8 patients.*9 sites"):
        split_into_silos(patients(8), None, split)


def test_cells_become_names_that_suit_folders():
    cells = ["St. Mary's", " st.  MARY'S", "../x", "Target", "", "a/b", "a:b", "é", "e\u0301"]
    whole = patients(9, hospital=lambda patient, image: cells[patient])
    parts = split_into_silos(whole, None, Split(method="column", column="hospital"))
    assert set(parts) == {"st. mary-s", "x", "target-2", "unknown", "a-b", "a-b-2", "é"}
    with pytest.raises(UserError, match="did you mean 'hospital'"):
        split_into_silos(whole, None, Split(method="column", column="hospitl"))


def write(folder, **values):
    quick = {"preset": "tiny", "rounds": 1, "local-steps": 1, "batch-size": 2}
    quick["resources"] = {"cpus-per-client": 1, "device": "cpu"}
    (folder / "split.toml").write_text(tomli_w.dumps(quick | values))
    return folder / "split.toml"


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coco")
    scenes.write_scenes(folder, train=12, val=1, test=1)
    path = folder / "harbour/train.json"
    document = json.loads(path.read_text())
    for number, entry in enumerate(document["images"]):
        entry |= {"camera": number % 2, "group": number % 6}
    path.write_text(json.dumps(document))
    return path


def test_coco_fields_name_the_silos_and_the_groups(coco, tmp_path):
    partition = {"train": str(coco), "method": "column", "column": "camera"}
    file = write(tmp_path, task="detection", classes=["car", "person"], partition=partition)
    experiment = load_experiment(file, {}, tmp_path)
    reader = SiloReader(make_task(experiment.spec))
    silo = reader.silo("1", experiment.sites["1"])
    assert {s.group for s in silo.train.samples + silo.val.samples} == {"1", "3", "5"}
    cars = sum(int((s.labels == 0).sum()) for s in silo.train.samples)
    assert (silo.train.counts["images"], silo.train.counts["boxes/car"]) == (4, cars)
    assert load_experiment(file, {"seed": 5}, tmp_path).sites == experiment.sites

    run = fedsilo.run(file, tmp_path / "run", in_process=True)
    assert set(run.final) == {"0", "1"}
    assert load_experiment(run.folder / "experiment.toml", {}, tmp_path).sites == experiment.sites


def test_a_table_of_reports_is_split_by_its_column(coco, tmp_path):
    images = sorted(coco.parent.rglob("*.[pj][np]g"))[:12]
    rows = [f"{path},Clear lungs.,yes,p{n // 2},{'AB'[n // 6]}" for n, path in enumerate(images)]
    (tmp_path / "all.csv").write_text("\n".join(["image,report,normal,patient,Ward", *rows]))
    partition = {"train": "all.csv", "method": "column", "column": "Ward"}
    experiment = load_experiment(
        write(tmp_path, task="captioning", partition=partition), {}, tmp_path
    )
    assert list(experiment.sites) == ["a", "b"]
    silo = SiloReader(make_task(experiment.spec)).silo("b", experiment.sites["b"])
    assert silo.train.counts == {"images": 4, "reports": 4, "patients": 2, "normal": 4}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sites.a.train": "x"}, "not both"),
        ({"partition.method": "column"}, "needs `column`"),
        ({"partition.column": "camera"}, "ignores `column`"),
        ({"partition.alpha": 0.5}, "`alpha` is for the method 'dirichlet'"),
        ({"partition.sites": 7}, "cannot fill 7 sites"),
        ({"partition.train": "absent.json"}, "`partition.train` names .* does not exist"),
        ({"faults.quorum": 3}, "exceeds the number of sites"),
    ],
)
def test_mistakes_are_named(coco, tmp_path, overrides, message):
    partition = {"train": str(coco), "sites": 2}
    file = write(tmp_path, task="detection", classes=["car"], partition=partition)
    with pytest.raises(UserError, match=message):
        load_experiment(file, overrides, tmp_path)
