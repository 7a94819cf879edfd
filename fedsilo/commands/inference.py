"""The commands that use a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from fedsilo.commands.options import (
    Device,
    DeviceOption,
    ModelArgument,
    NormalsOption,
    overrides,
    print_json,
)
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
    from fedsilo.inference import Model

    loaded = Model(model, device.value)
    if normals:
        loaded.use_normals(normals)
    for prediction in loaded.stream(images, draw):
        print_json(prediction)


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
    from data.dataset import Source
    from fedsilo.inference import Model
    from server_app.experiment_file import overridden

    if wrong := [pair for pair in rename or [] if "=" not in pair]:
        raise UserError(f"--rename takes OLD=NEW, such as vehicle=car, not '{wrong[0]}'")
    names = dict(pair.split("=", 1) for pair in rename or [])
    how = overridden({}, overrides(settings))
    Source.parse({"path": data} | how)  # or a key such as `rename` would pass for an argument
    print_json(Model(model, device.value).evaluate(data, names, **how), indent=2)
