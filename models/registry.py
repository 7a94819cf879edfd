"""Finds the tasks. A task is a folder here that sets `TASK_NAME`, with `TASK` in its `task.py`."""

import importlib
import pkgutil

import models
from fedsilo_core.errors import UserError, unknown_name
from models.task import Task, TaskSpec


def task_folders() -> dict[str, str]:
    found = pkgutil.iter_modules(models.__path__, "models.")
    packages = [importlib.import_module(module.name) for module in found if module.ispkg]
    return {p.TASK_NAME: p.__name__ for p in packages if hasattr(p, "TASK_NAME")}


def task_class(name: str) -> type[Task]:
    folders = task_folders()
    if name not in folders:
        raise UserError(unknown_name("task", name, folders))
    task: type[Task] = importlib.import_module(f"{folders[name]}.task").TASK
    return task


def make_task(spec: TaskSpec) -> Task:
    return task_class(spec.task)(spec)
