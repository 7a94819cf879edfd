"""The one logger through which everything speaks to the user."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger("fedsilo")
TERMINAL_ONLY = {"terminal_only": True}
"""As the `extra` of a message that no file may keep."""


def printable(text: str, keep: str = "") -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


class PrintableFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")


class LogFile(logging.FileHandler):
    """Stays silent on a full disk, which is reported by the write that matters."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, encoding="utf-8", delay=True)
        self.setFormatter(PrintableFormat("%(asctime)s %(levelname)s %(message)s"))
        self.addFilter(lambda record: not hasattr(record, "terminal_only"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """The default prints a traceback."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(handler: logging.Handler, *, alone: bool = True) -> Iterator[None]:
    """Send all messages to this handler, `alone` or beside the others, and close it afterwards."""
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [*([] if alone else log.handlers), handler], False
    log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.handlers, level, log.propagate = before
        log.setLevel(level)
        handler.close()
