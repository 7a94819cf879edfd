"""`[policy]` in a deployed site's file: what may run there, and what may leave."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, field_validator

from client_app.messages import LEAST_COHORT, Job, Payload, Refusal, Refused
from data.dataset import Dataset
from fedsilo_core.errors import unknown_name
from fedsilo_core.settings import Count, Settings, UserPath
from models.registry import task_class, task_folders
from strategies.base import Strategy
from strategies.registry import BUILT_IN, strategy_class, strategy_digest

_PAYLOAD_REFUSALS: dict[str, Refusal] = {
    "masked-update": Refusal.MASKED_UPDATE,
    "update": Refusal.UPDATE,
    "own-model": Refusal.OWN_MODEL,
}


class Policy(Settings):
    tasks: tuple[str, ...] | None = None
    """All, if unset."""
    strategies: tuple[str, ...] | None = None
    """Of the built-in ones; all, if unset."""
    custom_strategies: tuple[UserPath, ...] = ()
    """`file.py:Class` of each strategy whose own site half may run."""
    payloads: tuple[Payload, ...] = ("metrics", "masked-update")
    min_patients: Count = 10
    """To train or report on. Images count where the data names no patients."""
    min_cohort: Annotated[Count, Field(ge=LEAST_COHORT)] = LEAST_COHORT

    @field_validator("tasks", "strategies")
    @classmethod
    def _are_known(cls, names: tuple[str, ...], info: Any) -> tuple[str, ...]:
        kind, known = (
            ("task", task_folders()) if info.field_name == "tasks" else ("strategy", BUILT_IN)
        )
        if unknown := [name for name in names if name not in known]:
            raise ValueError(unknown_name(kind, unknown[0], known))
        return names

    def admit(self, job: Job) -> type[Strategy]:
        """The strategy whose site half runs. The job only chooses among what is installed."""
        if job.spec.task not in (task_folders() if self.tasks is None else self.tasks):
            raise Refused(Refusal.TASK)
        strategy = self._strategy(job)
        for payload in job.payloads:
            self.allow(payload)
        task = task_class(job.spec.task)
        tables = [
            task.Model.parse(job.spec.model),
            task.Training.parse(job.spec.training),
            strategy.Options.parse(job.strategy_options),
        ]
        if any(_paths(tables)):
            raise Refused(Refusal.PATH)
        return strategy

    def allow(self, payload: str) -> None:
        if payload in _PAYLOAD_REFUSALS and payload not in self.payloads:
            raise Refused(_PAYLOAD_REFUSALS[payload])

    def covers(self, dataset: Dataset[Any]) -> bool:
        """Whether there are enough patients for results to leave."""
        return dataset.patients >= self.min_patients

    def _strategy(self, job: Job) -> type[Strategy]:
        if job.strategy_digest:
            for name in map(str, self.custom_strategies):
                is_named = name.rpartition(":")[2] == job.strategy
                if is_named and strategy_digest(name) == job.strategy_digest:
                    return strategy_class(name)
            raise Refused(Refusal.SITE_HALF)
        if job.strategy not in (BUILT_IN if self.strategies is None else self.strategies):
            raise Refused(Refusal.STRATEGY)
        return strategy_class(job.strategy)


def _paths(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel):  # a default is the installed code's own, not the message's
        yield from _paths([getattr(value, name) for name in value.model_fields_set])
    elif isinstance(value, dict):
        yield from _paths(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for inner in value:
            yield from _paths(inner)
