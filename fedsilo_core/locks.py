"""Keeps two processes out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedsilo_core.errors import UserError


@contextmanager
def held_alone(lock: Path, otherwise: str) -> Iterator[None]:
    """The system drops the lock with its process, so a crash leaves none behind."""
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(otherwise) from None
    except OSError as error:
        raise UserError(f"cannot write to {lock.parent}: {error.strerror}") from None
    with held:
        yield
