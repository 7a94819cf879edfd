"""Keeps two processes out of one folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedsilo_core.errors import UserError
from fedsilo_core.files import naming_unwritable


@contextmanager
def held_alone(lock: Path, otherwise: str) -> Iterator[None]:
    """The system drops the lock with its process, so a crash leaves none behind."""
    with naming_unwritable(lock.parent):
        lock.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(lock).acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(otherwise) from None
    with held:
        yield
