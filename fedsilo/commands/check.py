"""The command that reads all data and trains nothing."""

from pathlib import Path
from typing import Annotated

import typer

from fedsilo.commands.options import SetOption, overrides, print_json
from fedsilo_core.errors import UserError


def check(
    file: Annotated[
        str, typer.Argument(help="An experiment file, a demo, or a site's file or kit.")
    ],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every problem.")
    ] = False,
    sheet: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The contact sheet; by default runs/check-NAME.png."),
    ] = None,
    settings: SetOption = None,
) -> None:
    """Read all data, and say what is wrong with it."""
    from fedsilo import checking

    sheet = sheet or Path("runs", f"check-{Path(file).absolute().stem}.png")
    found = checking.check(file, overrides(settings), sheet=sheet, progress=True)
    if as_json:
        print_json(found.dump(), indent=2)
    else:
        checking.print_check(found)
    if found.refusals:
        raise UserError("\n  ".join(["training would be refused:", *found.refusals]))
    if not as_json:
        print("Training can start.")
