"""Comparing settings from Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedsilo.running import resumable_folder
from fedsilo_core.errors import UserError
from simulation.arms import design_arms
from simulation.baselines import design_baselines
from simulation.comparison import Comparison, run_comparison


def compare(
    experiment: str | Path,
    vary: Mapping[str, Sequence[Any]] | None = None,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    seeds: int = 3,
    baselines: bool = False,
    in_process: bool = False,
    ray_address: str | None = None,
) -> Comparison:
    """Run every combination of `vary` with each seed, or continue that in `out`.

    `vary` and `settings` have dotted keys: `{"strategy": ["fedavg", "fada"]}`. A mistake raises
    `UserError` before anything trains. A run that fails stops no other, and is in `.failed`.
    `in_process` and `ray_address` are as for `run`.
    """
    if seeds < 1:
        raise UserError(f"a comparison needs at least one seed, not {seeds}")
    with resumable_folder(experiment, out) as folder:
        designs = design_arms(experiment, vary or {}, settings or {}, folder)
        if baselines:
            designs += design_baselines(designs)
        return run_comparison(
            designs, seeds, folder, in_process=in_process, ray_address=ray_address
        )
