"""The command that shows the evidence for a prediction."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fedsilo.commands.options import Device, DeviceOption, ModelArgument, NormalsOption, print_json


def explain(
    model: ModelArgument,
    images: Annotated[list[Path], typer.Argument(help="Image or DICOM files, or folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the page and the pictures.")],
    counterfactuals: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Seek the smallest change that overturns each of the N main sentences or boxes; "
            "0 draws only maps, which is quick.",
        ),
    ] = None,
    only: Annotated[
        list[int] | None,
        typer.Option(metavar="NUMBER", help="Seek it for this sentence or box instead."),
    ] = None,
    induce: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Seek one that adds a finding, such as nodule, or a box: CLASS@x1,y1,x2,y2.",
        ),
    ] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", help="The size of the changes for and against each; 0 for none."
        ),
    ] = None,
    normals: NormalsOption = None,
    device: DeviceOption = Device.AUTO,
) -> None:
    """Show why the model said what it said, in DIR/explanation.html."""
    from fedsilo import explaining
    from fedsilo.explanation.folder import PAGE_FILE

    given = {"counterfactuals": counterfactuals, "only": only, "induce": induce, "budget": budget}
    wishes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    results = explaining.explain(model, images, out, normals=normals, device=device.value, **wishes)
    for result in results:
        print_json(result)
    print(f"open {out / PAGE_FILE}", file=sys.stderr)
