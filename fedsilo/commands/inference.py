"""The commands that use a trained model."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsilo.commands.options import Device, DeviceOption, ModelArgument, NormalsOption
from fedsilo_core.errors import UserError


def predict(
    model: ModelArgument,
    images: Annotated[list[Path], typer.Argument(help="Image files, or folders of them.")],
    draw: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save pictures of the results here.")
    ] = None,
    normals: NormalsOption = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Print a line of JSON for each image."""
    loaded = _load(model, device)
    if normals:
        loaded.use_normals(normals)
    for prediction in loaded.stream(images, draw):
        print(json.dumps(prediction, ensure_ascii=False), flush=True)


def evaluate(
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help="An annotation file, or a folder.")],
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Map a class name of the data.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="How to read the data, such as format=coco or where.split=test.",
        ),
    ] = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Print a model's scores on labelled data, as JSON."""
    from server_app.experiment_file import overridden, parse_override

    if wrong := [pair for pair in rename or [] if "=" not in pair]:
        raise UserError(f"--rename takes OLD=NEW, such as vehicle=car, not '{wrong[0]}'")
    names = dict(pair.split("=", 1) for pair in rename or [])
    how = overridden({}, dict(map(parse_override, settings or [])))
    scores = _load(model, device).evaluate(data, names, **how)
    print(json.dumps(scores, indent=2, ensure_ascii=False))


def _load(model: Path, device: Device) -> Any:
    from fedsilo.inference import load_model

    return load_model(model, device.value)
