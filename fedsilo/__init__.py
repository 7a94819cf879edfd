"""Federated detection and chest X-ray reporting on Flower.

Names load on first use, so that importing this package and `fedsilo --help` stay quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedsilo.clash import refuse_shadowed_packages

refuse_shadowed_packages()

if TYPE_CHECKING:
    from fedsilo.checking import Check as Check
    from fedsilo.checking import check as check
    from fedsilo.comparing import compare as compare
    from fedsilo.deploying import coordinator as coordinator
    from fedsilo.deploying import enrol as enrol
    from fedsilo.deploying import join as join
    from fedsilo.deploying import provision as provision
    from fedsilo.deploying import revoke as revoke
    from fedsilo.deploying import site as site
    from fedsilo.explaining import explain as explain
    from fedsilo.inference import Model as Model
    from fedsilo.inference import evaluate as evaluate
    from fedsilo.inference import load_model as load_model
    from fedsilo.inference import predict as predict
    from fedsilo.running import Run as Run
    from fedsilo.running import run as run
    from fedsilo_core.errors import RunFailed as RunFailed
    from fedsilo_core.errors import UserError as UserError
    from simulation.comparison import Comparison as Comparison
    from strategies.averaging import WeightedMean as WeightedMean
    from strategies.base import Needs as Needs
    from strategies.base import SiteHalf as SiteHalf
    from strategies.base import State as State
    from strategies.base import Strategy as Strategy
    from strategies.base import Update as Update

_HOMES = {
    "fedsilo.checking": ("Check", "check"),
    "fedsilo.comparing": ("compare",),
    "fedsilo.deploying": ("coordinator", "enrol", "join", "provision", "revoke", "site"),
    "fedsilo.explaining": ("explain",),
    "fedsilo.inference": ("Model", "evaluate", "load_model", "predict"),
    "fedsilo.running": ("Run", "run"),
    "fedsilo_core.errors": ("RunFailed", "UserError"),
    "simulation.comparison": ("Comparison",),
    "strategies.averaging": ("WeightedMean",),
    "strategies.base": ("Needs", "SiteHalf", "State", "Strategy", "Update"),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(home), name)
    raise AttributeError(f"module 'fedsilo' has no attribute '{name}'")
