"""The command line. Results go to standard output, and messages to standard error."""

import gc
import io
import logging
import signal
import sys

import typer

from fedsilo.commands import check, deployment, explain, inference, training
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.logs import PrintableFormat, printable

app = typer.Typer(
    help="Federated detection and chest X-ray reporting on Flower.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    check.check,
    training.run,
    training.compare,
    training.strategies,
    inference.predict,
    inference.evaluate,
    explain.explain,
    deployment.provision,
    deployment.join,
    deployment.enrol,
    deployment.revoke,
    deployment.coordinator,
    deployment.site,
):
    app.command()(command)


def main() -> None:
    gc.set_threshold(50_000)  # at the default of 700, collecting is a third of the imports' time
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormat("warning: %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that is not valid text keeps its odd bytes, as escapes that JSON has too.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (UserError, RunFailed) as error:
        print(printable(f"error: {error}", keep="\n"), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
