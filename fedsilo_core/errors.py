"""Errors that are shown to the user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake that the user can mend. The command line exits with status 2."""


class RunFailed(Exception):
    """A sound experiment could not finish. The command line exits with status 1."""


def unknown_name(kind: str, name: str, valid: Iterable[str], prefix: str = "") -> str:
    """Say that `name` is not a `kind`, and offer the nearest valid one or else all of them."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"unknown {kind} '{prefix}{name}'; did you mean '{prefix}{nearest[0]}'?"
    return f"unknown {kind} '{prefix}{name}'; choose from: {', '.join(names) or '(none)'}"
