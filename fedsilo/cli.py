"""The command line. Results go to standard output, and messages to standard error.

Commands import what they need when they run, so that `--help` does not wait for PyTorch.
"""

import enum
import json
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsilo_core.errors import RunFailed, UserError

app = typer.Typer(
    help="Federated detection and chest X-ray reporting on Flower.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Device(enum.StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


ExperimentArgument = Annotated[
    str, typer.Argument(help="An experiment file, demo-detection or demo-captioning.")
]
ModelArgument = Annotated[Path, typer.Argument(help="A run folder, or the model folder in it.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as rounds=3."),
]
InProcessOption = Annotated[
    bool, typer.Option("--in-process", help="Run the sites in turn, without Flower and Ray.")
]
DeviceOption = Annotated[Device, typer.Option(help="Where the model runs.")]


@app.command()
def run(
    experiment: ExperimentArgument,
    out: Annotated[
        Path | None, typer.Option(help="The run folder: a new one, or one to continue.")
    ] = None,
    settings: SetOption = None,
    in_process: InProcessOption = False,
) -> None:
    """Train a federation of simulated sites."""
    from fedsilo import running, tables
    from server_app.experiment_file import parse_override

    overrides = dict(map(parse_override, settings or []))
    finished = running.run(experiment, out, overrides, in_process=in_process)
    tables.print_final_scores(finished.summary)
    print(f"The results are in {finished.folder}")


@app.command()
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
) -> None:
    """Train every combination of some settings, and rank them."""
    from fedsilo import comparing, tables
    from server_app.experiment_file import parse_override, parse_variation

    varied: dict[str, list[Any]] = {}
    for key, values in map(parse_variation, vary or []):
        varied.setdefault(key, []).extend(values)
    overrides = dict(map(parse_override, settings or []))
    comparison = comparing.compare(
        experiment, varied, out, overrides, seeds=seeds, baselines=baselines, in_process=in_process
    )
    tables.print_ranking(comparison.ranking)
    print(f"The results are in {comparison.folder}; open report.html there")
    if failed := comparison.failed:
        causes = "".join(f"\n  {r['arm']}, seed {r['seed']}: {r['error']}" for r in failed)
        raise RunFailed(f"{len(failed)} of {len(comparison.results)} runs failed:{causes}")


@app.command()
def strategies() -> None:
    """List the strategies, with their options, their needs and what they send."""
    from fedsilo.strategy_list import print_strategies

    print_strategies()


@app.command()
def predict(
    model: ModelArgument,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save pictures of the results here.")
    ] = None,
    normals: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Captioning: your own normal radiographs.")
    ] = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Print a line of JSON for each image."""
    loaded = _load(model, device)
    if normals:
        loaded.use_normals(normals)
    for prediction in loaded.stream(images, draw):
        print(json.dumps(prediction, ensure_ascii=False), flush=True)


@app.command()
def evaluate(
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help="An annotation file, or a folder.")],
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Map a class name of the data.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="The data's format, if not recognised.")
    ] = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Print a model's scores on labelled data, as JSON."""
    if wrong := [pair for pair in rename or [] if "=" not in pair]:
        raise UserError(f"--rename takes OLD=NEW, such as vehicle=car, not '{wrong[0]}'")
    names = dict(pair.split("=", 1) for pair in rename or [])
    scores = _load(model, device).evaluate(data, names, format)
    print(json.dumps(scores, indent=2, ensure_ascii=False))


def _load(model: Path, device: Device) -> Any:
    from fedsilo.inference import load_model

    return load_model(model, device.value)


def main() -> None:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (UserError, RunFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
