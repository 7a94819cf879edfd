"""Finding strategies, users' own too, refusing what cannot work, and listing them."""

import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

import fedsilo
from fedsilo import UserError
from fedsilo.strategy_list import print_strategies
from fedsilo_core.settings import Typed
from server_app.experiment_file import load_experiment
from strategies.registry import BUILT_IN, resolve_name, strategy_class

RULE = """
from __future__ import annotations
from dataclasses import dataclass
from strategies.fedavg import FedAvg
from models.roles import Role

@dataclass
class Note:
    role: Role

class Rule(FedAvg):
    class Options(FedAvg.Options):
        top_share: float = 0.5
"""
HEAD = "from fedsilo import Strategy\nclass Rule(Strategy):\n"


def test_a_file_is_relative_to_where_its_name_was_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my experiments"
    assert resolve_name("rule.py:Rule", folder) == f"{folder}/rule.py:Rule"
    assert resolve_name("..\\rule.py:Rule", folder) == f"{tmp_path}/rule.py:Rule"
    assert resolve_name(Typed("rule.py:Rule"), folder) == f"{tmp_path}/rule.py:Rule"
    assert resolve_name("fedavg", folder) == "fedavg"


def test_a_module_nearby_becomes_its_file_and_an_installed_one_stays(tmp_path, monkeypatch):
    for file in ("here.py", "beside/rules/mine.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "beside"
    assert resolve_name("here:Rule", folder) == f"{tmp_path}/here.py:Rule"
    assert resolve_name("rules.mine:Rule", folder) == f"{folder}/rules/mine.py:Rule"
    installed = resolve_name("strategies.krum:Krum", folder)
    assert strategy_class(installed) is strategy_class("krum")


@pytest.mark.parametrize("file", ["models.py", "strategies.py", "json.py"])
def test_a_users_file_shadows_nothing_and_may_import_its_neighbours(tmp_path, file):
    neighbour = f"beside_{file}"
    (tmp_path / neighbour).write_text("VALUE = 1")
    text = f"{RULE}import {Path(neighbour).stem}\n".replace("\n", "\r\n")
    (tmp_path / file).write_text(text, encoding="utf-8-sig")
    path, module = list(sys.path), sys.modules[Path(file).stem]
    rule = strategy_class(resolve_name(f"{Path(file).stem}:Rule", tmp_path))
    assert rule.Options.parse({"top-share": 0.25}).top_share == 0.25
    assert (sys.path, sys.modules[Path(file).stem]) == (path, module)


def test_an_edited_file_is_read_again(tmp_path):
    for share in ("0.5", "0.7"):
        (tmp_path / "rule.py").write_text(RULE.replace("0.5", share))
        assert strategy_class(f"{tmp_path}/rule.py:Rule").Options().top_share == float(share)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (RULE, "other.py:Rule", r"other\.py, which does not exist"),
        (RULE, "rule.py", r"class too, as in 'rule\.py:MyRule'"),
        (RULE, "rule.py:Rules", "did you mean 'Rule'"),
        (RULE, "rule.py:Note", "subclass of `fedsilo.Strategy`"),
        (RULE, "no_such_module:Rule", "No module named 'no_such_module'"),
        (RULE, "fedprx", "did you mean 'fedprox'"),
        ("\nclass Rule(:\n", "rule.py:Rule", r"SyntaxError.*line 2"),
        ("\n\n1 / 0", "rule.py:Rule", r"rule\.py, line 3: ZeroDivisionError"),
        ("raise SystemExit(0)", "rule.py:Rule", "SystemExit"),
        (HEAD + "    pass", "rule.py:Rule", "must define `aggregate` or `round`"),
        (HEAD + "    class Options: pass", "rule.py:Rule", "subclass of `Strategy.Options`"),
        (HEAD + "    class Site: pass", "rule.py:Rule", "subclass of `fedsilo.SiteHalf`"),
    ],
)
def test_a_mistake_gives_one_clear_message(tmp_path, text, name, message):
    (tmp_path / "rule.py").write_text(text)
    with pytest.raises(UserError, match=message):
        strategy_class(resolve_name(name, tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "krum", "strategy-options.faulty": 1}, "at least 5 sites, not 3"),
        ({"strategy": "krum", "strategy-options.keep": 4}, "at least 4 sites"),
        ({"strategy": "trimmed-mean", "strategy-options.faulty": 2}, "at least 5 sites"),
        ({"strategy": "fedprox", "strategy-options.mu": -1}, r"strategy-options\.mu"),
        ({"strategy": "fedbn", "model.frozen-stride": 16}, "needs BatchNorm layers"),
    ],
)
def test_an_impossible_pairing_is_refused(detection_experiment, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        fedsilo.run(detection_experiment, tmp_path, changes, in_process=True)


def test_only_the_parts_that_use_the_target_need_one(detection_experiment, tmp_path):
    values = tomllib.loads(detection_experiment.read_text())
    file = tmp_path / "no-target.toml"
    file.write_text(tomli_w.dumps(values | {"target": {}}))
    for name in ("fada", "distill", "feddg"):
        with pytest.raises(UserError, match="needs unlabelled images"):
            load_experiment(file, {"strategy": name}, tmp_path)
    options = {"attention": False, "alignment": 0}
    load_experiment(file, {"strategy": "fada", "strategy-options": options}, tmp_path)


def test_the_list_and_the_manual_have_every_strategy_and_option(capsys):
    print_strategies()
    listed = capsys.readouterr().out
    manual = (Path(__file__).parents[2] / "docs/strategies.md").read_text("utf-8")
    for name in BUILT_IN:
        assert f"{name}: " in listed
        assert f"`{name}`" in manual
        for option in strategy_class(name).Options.model_fields.values():
            assert option.description
            assert f"  {option.alias}" in listed
            assert f"`{option.alias}`" in manual
    for fact in ("mu = 0.01", "the task detection;", "3 sites or more", "doubles the traffic"):
        assert fact in " ".join(listed.split())
