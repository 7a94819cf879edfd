import pytest

from fedsilo_core.errors import UserError
from models.detector.task import Detection
from server_app.experiment_file import load_experiment, parse_override
from server_app.run_folder import RunFolder


def load(path, *settings):
    return load_experiment(path, dict(map(parse_override, settings)), path.parent / "out")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("round=3", "unknown setting 'round'; did you mean 'rounds'?"),
        ("local_steps=3", "did you mean 'local-steps'?"),
        (
            "training.learning-rte=1",
            "'training.learning-rte'; did you mean 'training.learning-rate'?",
        ),
        ("sites.tunnel.vall=x", "did you mean 'sites.tunnel.val'?"),
        ("target.test.fromat=x", "did you mean 'target.test.format'?"),
        ("strategy-options.weighing=equal", "did you mean 'strategy-options.weighting'?"),
        ("rounds=many", "setting 'rounds': input should be a valid integer, not 'many'"),
        ("rounds=true", "setting 'rounds': input should be a valid integer, not True"),
        ("rounds=0", "greater than or equal to 1"),
        ("classes=car", "setting 'classes': input should be a list, not 'car'"),
        ("classes=[]", "detection needs the setting `classes`"),
        ('classes=["car", "Car"]', "names a class twice"),
        ("model=3", "setting 'model': input should be a table"),
        ("training.learning-rate=nan", "setting 'training.learning-rate'"),
        ("training.optimizer=adam", "'sgd', 'adamw', 'radam' or 'muon'"),
        ("training.momentum=1", "setting 'training.momentum': input should be less than 1"),
        ("training.zoom=[1.2, 0.8]", "`zoom` must give its lower bound first"),
        ("training.anchor-iou=[0.7, 0.3]", "`anchor-iou` must give its lower bound first"),
        ("model.strides=[8]", "`anchor-sizes` needs a list for each of `strides`"),
        ("task=detect", "did you mean 'detection'?"),
        ("preset=huge", "choose from: paper, small, tiny"),
        ("strategy=fedavgg", "did you mean 'fedavg'?"),
        ("adaptation=probabilistic_teacher", "did you mean 'probabilistic-teacher'?"),
        ("sites.tunnel.train=/no/such.json", "`sites.tunnel.train` names /no/such.json, which"),
        ("model.weights=/no/such.pt", "`model.weights` names /no/such.pt"),
        ("sites.target.train=/", "a site cannot be called 'target'"),
        ("sites.a/b.train=/", "a site cannot be called 'a/b'"),
        ("sites.new.val=/", "the setting 'sites.new.train' is required"),
        ("faults.quorum=4", "exceeds the number of sites, 3"),
        ("rounds", "expected KEY=VALUE"),
        ("format=2", "needs a newer fedsilo"),
    ],
)
def test_a_mistake_is_named(detection_experiment, setting, message):
    with pytest.raises(UserError) as caught:
        load(detection_experiment, setting)
    assert message in str(caught.value)


def test_the_file_overrides_the_preset_and_the_command_line_the_file(detection_experiment):
    experiment = load(detection_experiment, "batch-size=3", "model.head-width=32")
    assert (experiment.rounds, experiment.batch_size) == (2, 3)
    assert (experiment.model["head-width"], experiment.model["backbone"]) == (32, "test_resnet")
    assert experiment.adaptation == "probabilistic-teacher"
    assert experiment.strategy_options["weighting"] == "equal"


def test_a_preset_may_choose_the_strategy(detection_experiment, monkeypatch):
    monkeypatch.setitem(Detection.presets["tiny"], "strategy", "fedprox")
    assert load(detection_experiment).strategy == "fedprox"
    assert load(detection_experiment, "strategy=fedavg").strategy == "fedavg"


def test_paths_are_relative_to_the_file_but_typed_ones_to_the_shell(tmp_path, monkeypatch):
    (tmp_path / "a b/d").mkdir(parents=True)
    for file in ("a b/d/train.json", "val.json"):
        (tmp_path / file).touch()
    text = (
        "\ufefftask = 'detection'\r\nclasses = ['car']\r\n[sites.'병원']\r\ntrain = 'd\\train.json'"
    )
    (path := tmp_path / "a b/e.toml").write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)
    experiment = load(path, "sites.병원.val=val.json")
    assert experiment.sites["병원"].train.path == tmp_path / "a b/d/train.json"
    assert experiment.sites["병원"].val.path == tmp_path / "val.json"
    assert experiment.adaptation == "none"
    with pytest.raises(UserError, match=r"needs images in `target\.unlabelled`"):
        load(path, "adaptation=unbiased-teacher")


def test_a_missing_or_broken_file(tmp_path):
    with pytest.raises(UserError, match="there is no experiment file"):
        load(tmp_path / "e.toml")
    with pytest.raises(UserError, match="did you mean 'demo-detection'"):
        load_experiment("demo-detect", {}, tmp_path)
    (tmp_path / "e.toml").write_text("task = 'detection'\nrounds = ")
    with pytest.raises(UserError, match="is not valid TOML"):
        load(tmp_path / "e.toml")


RULE = "from strategies.fedavg import FedAvg\nimport rule_parts\nclass Rule(FedAvg):\n    pass\n"


def test_an_edit_to_a_strategy_or_its_neighbour_is_another_setting(detection_experiment, tmp_path):
    def loaded(rule, neighbour):
        (tmp_path / "rule.py").write_bytes(rule.encode())
        (tmp_path / "rule_parts.py").write_text(neighbour)
        return load(detection_experiment, f"strategy={tmp_path}/rule.py:Rule")

    run = RunFolder(tmp_path / "run")
    run.write_experiment(run.reconcile(first := loaded(RULE, "")))
    run.sites.mkdir()
    run.model.mkdir()
    assert loaded(RULE.replace("\n", "\r\n"), "") == first
    for edited in (loaded(RULE + "A = 1", ""), loaded(RULE, "A = 1")):
        with pytest.raises(UserError, match="other settings: `strategy-digest`"):
            run.reconcile(edited)


def test_a_strategy_that_cannot_be_made_is_named(detection_experiment, tmp_path):
    rule = RULE.replace("import rule_parts", "").replace("pass", "def __init__(self): pass")
    (tmp_path / "rule.py").write_text(rule)
    with pytest.raises(UserError, match="must take `options`"):
        load(detection_experiment, f"strategy={tmp_path}/rule.py:Rule")


@pytest.mark.parametrize("setting", ["sites.tunnel.train={}/a.json", "strategy={}/rule.py:Rule"])
def test_a_path_that_cannot_be_looked_up_is_named(detection_experiment, tmp_path, setting):
    (closed := tmp_path / "closed").mkdir(mode=0)
    try:
        with pytest.raises(UserError, match="closed"):
            load(detection_experiment, setting.format(closed))
    finally:
        closed.chmod(0o700)


def test_a_setting_outside_its_table_is_pointed_there(detection_experiment, tmp_path):
    with pytest.raises(UserError, match=r"did you mean 'resources\.device'"):
        load_experiment(detection_experiment, {"device": "cpu"}, tmp_path)
