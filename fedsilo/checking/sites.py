"""Checks a deployed site's file, which names data but neither a task nor classes."""

from collections.abc import Mapping

from client_app.messages import Refusal
from client_app.site_folder import SiteFile, SiteFolder
from data import reports
from data.boxes import formats as boxes
from data.boxes.index import BoxSample
from data.dataset import Dataset, Source
from fedsilo.checking.result import Check
from fedsilo.checking.survey import Survey, noting_refusal
from fedsilo_core.errors import UserError
from fedsilo_core.hardware import choose_device
from fedsilo_core.keys import public_text
from models import captioner, detector
from models.detector.task import Detection
from models.registry import make_task
from models.task import Task, TaskSpec
from strategies.registry import strategy_class


class _DetectionOfAnyClass(Detection):
    def __init__(self) -> None:
        super().__init__(TaskSpec(task=detector.TASK_NAME, classes=("any",)))

    def read(self, source: Source, rename: Mapping[str, str]) -> Dataset[BoxSample]:
        return boxes.read_boxes(source, (), rename)


def survey_site(file: SiteFile) -> Check:
    found, task = Check(), None
    with noting_refusal(found, f"site {file.name}"):
        task = _task_of(file.train)
        found.task = task.spec.task
        choose_device(file.device)
    survey = Survey(found, task)
    survey.site(file.name, file)
    survey.target(file.target, file.target_test, file.target_rename)
    return found


def check_kit(found: Check, folder: SiteFolder) -> None:
    """What a deployed site needs beside sound data."""
    policy, name = folder.policy(), folder.read_name()
    with noting_refusal(found):
        for strategy in policy.custom_strategies:
            strategy_class(str(strategy))
        key = public_text(folder.key().public_key())
        for enrolled, listed in folder.members().sites.items():
            if listed == key and enrolled != name:
                raise UserError(f"this key is enrolled as '{enrolled}', but `name` is '{name}'")
    for one in found.sets:
        if one.split == "train" and not found.refusals and not policy.covers(one.dataset):
            found.refuse(f"site {name}: {Refusal.PATIENTS.advice}")
        if one.split == "val" and not policy.covers(one.dataset):
            one.dataset.notes.append("fewer patients than `min-patients`, so no scores will leave")


def _task_of(train: Source) -> Task:
    path = train.path
    try:
        path.stat()
    except OSError as error:
        raise UserError(f"`train` names {path}, which cannot be read: {error.strerror}") from None
    if reports.recognise(train):
        return make_task(TaskSpec(task=captioner.TASK_NAME))
    # The reader of boxes can say what is wrong with a JSON or YAML file that none recognises.
    if boxes.recognise(train) or path.suffix.lower() in (".json", ".yaml", ".yml"):
        return _DetectionOfAnyClass()
    if train.format:
        raise UserError(f"'{train.format}' is no format of boxes or of reports")
    raise UserError(
        f"cannot tell whether {path} holds boxes or reports. Name an annotation file, a table "
        'or one split\'s folder, or state its format: train = { path = "…", format = "…" }'
    )
