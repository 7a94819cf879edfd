"""What several commands share: arguments, options, and their way to print JSON."""

import enum
import json
from pathlib import Path
from typing import Annotated, Any

import typer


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
RayAddressOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run the sites on this Ray cluster.")
]
NormalsOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Captioning: your own normal radiographs.")
]
DeviceOption = Annotated[Device, typer.Option(help="Where the model runs.")]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    """The values of `--set`, by their dotted keys."""
    from server_app.experiment_file import parse_override

    return dict(map(parse_override, settings or []))


def print_json(value: Any, indent: int | None = None) -> None:
    print(json.dumps(value, indent=indent, ensure_ascii=False), flush=True)
