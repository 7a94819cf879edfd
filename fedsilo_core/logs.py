"""The one logger through which everything speaks to the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("fedsilo")


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send all messages to this handler alone, and close it afterwards."""
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.handlers, level, log.propagate = before
        log.setLevel(level)
        handler.close()
