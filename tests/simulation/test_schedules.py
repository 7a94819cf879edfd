import pytest

from fedsilo_core.errors import UserError
from server_app.experiment import Experiment
from server_app.run_folder import RunFolder
from simulation.schedules import on_first_schedule


def job(folder, rounds, steps, began_with=None, **training):
    values = {"task": "detection", "sites": {"a": {"train": "a"}}, "training": training}
    asked, run = (
        Experiment.parse(values | {"rounds": rounds, "local-steps": steps}),
        RunFolder(folder),
    )
    if began_with:
        run.write_experiment(asked.changed({"training": {"schedule-steps": began_with}}))
        run.model.mkdir()
    return asked, run


def schedules(*jobs):
    return [asked.training.get("schedule-steps") for asked, _ in on_first_schedule(jobs)]


def test_new_runs_take_the_first_schedule_in_rounds(tmp_path):
    new = tmp_path / "new"
    old, same, pooled = job(tmp_path, 8, 5, began_with=10), job(new, 8, 5), job(new, 8, 15)
    longer, own = job(new, 9, 5), job(new, 8, 5, **{"schedule-steps": 7})
    assert schedules(same, old, pooled, longer, own) == [10, 10, 30, None, 7]


def test_runs_that_began_on_different_schedules_are_not_ranked(tmp_path):
    with pytest.raises(UserError, match="schedules of 2 and of 8 rounds"):
        schedules(
            job(tmp_path / "a", 8, 5, began_with=10), job(tmp_path / "b", 8, 5, began_with=40)
        )
