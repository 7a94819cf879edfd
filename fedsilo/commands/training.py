"""The commands that train."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedsilo.commands.options import (
    ExperimentArgument,
    InProcessOption,
    RayAddressOption,
    SetOption,
    overrides,
)
from fedsilo_core.errors import RunFailed


def run(
    experiment: ExperimentArgument,
    out: Annotated[
        Path | None, typer.Option(help="The run folder: a new one, or one to continue.")
    ] = None,
    settings: SetOption = None,
    coordinator: Annotated[
        Path | None, typer.Option(metavar="KIT", help="Train this coordinator's real sites.")
    ] = None,
    in_process: InProcessOption = False,
    ray_address: RayAddressOption = None,
) -> None:
    """Train a federation of simulated or deployed sites."""
    from simulation.flower import head_start

    with head_start(ray_address, wanted=not (in_process or coordinator)):
        from fedsilo import running, tables

        finished = running.run(
            experiment, out, overrides(settings),
            coordinator=coordinator, in_process=in_process, ray_address=ray_address,
        )  # fmt: skip
    tables.print_final_scores(finished.summary)
    print(f"The results are in {finished.folder}")


def compare(
    experiment: ExperimentArgument,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="A setting and its values; may be repeated."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="Runs of each combination.")] = 3,
    out: Annotated[
        Path | None, typer.Option(help="The comparison's folder: a new one, or one to continue.")
    ] = None,
    settings: SetOption = None,
    baselines: Annotated[
        bool, typer.Option("--baselines", help="Add each site alone, pooled data and the oracle.")
    ] = False,
    in_process: InProcessOption = False,
    ray_address: RayAddressOption = None,
) -> None:
    """Train every combination of some settings, and rank them."""
    from fedsilo import comparing, tables
    from server_app.experiment_file import parse_variation

    varied: dict[str, list[Any]] = {}
    for key, values in map(parse_variation, vary or []):
        varied.setdefault(key, []).extend(values)
    comparison = comparing.compare(
        experiment, varied, out, overrides(settings),
        seeds=seeds, baselines=baselines, in_process=in_process, ray_address=ray_address,
    )  # fmt: skip
    tables.print_ranking(comparison.ranking)
    print(f"The results are in {comparison.folder}; open report.html there")
    if failed := comparison.failed:
        causes = "".join(f"\n  {r['arm']}, seed {r['seed']}: {r['error']}" for r in failed)
        raise RunFailed(f"{len(failed)} of {len(comparison.results)} runs failed:{causes}")


def strategies() -> None:
    """List the strategies, with their options, their needs and what they send."""
    from fedsilo.strategy_list import print_strategies

    print_strategies()
