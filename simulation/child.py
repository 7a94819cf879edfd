"""Calls a function in a process of its own, which takes its memory and connections with it.

`multiprocessing` would run the user's script again.
"""

import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedsilo_core.errors import RunFailed, UserError
from server_app.superlinks import last_words


def in_child(
    function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] | None = None
) -> Any:
    """Arguments and result travel as JSON. Raises the function's `UserError`, or `RunFailed`."""
    with tempfile.TemporaryDirectory(prefix="fedsilo-") as name:
        call, result, output = (Path(name, file) for file in ("call", "result", "output"))
        call.write_text(json.dumps([f"{function.__module__}:{function.__name__}", arguments]))
        with output.open("wb") as file:
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, call, result],
                env={**os.environ, **(environment or {}), "TMPDIR": name},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        if not result.exists():
            raise RunFailed(last_words(output))
        value, mistake = json.loads(result.read_text())
    if mistake:
        raise UserError(mistake)
    return value


def main() -> None:
    call, result = map(Path, sys.argv[1:])
    name, arguments = json.loads(call.read_text())
    try:
        answer = [pkgutil.resolve_name(name)(*arguments), None]
    except UserError as mistake:
        answer = [None, str(mistake)]
    result.write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
