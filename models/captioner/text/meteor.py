"""METEOR from pycocoevalcap, on one Java process for each Python process."""

import atexit
import contextlib
import functools
import shutil
import threading
from collections.abc import Mapping

from pycocoevalcap.meteor.meteor import Meteor

from fedsilo_core.logs import log

START_SECONDS = 120.0
SECONDS_A_REPORT = 0.1
Captions = Mapping[int, list[str]]

_turn = threading.Lock()


class _Java(Meteor):
    def close(self) -> None:
        self.meteor_p.kill()
        with contextlib.suppress(OSError), self.meteor_p:
            pass  # leaving the block closes the pipes and waits

    def __del__(self) -> None:
        """The parent's waits for a lock that a failed call never gives back."""


@functools.cache
def _java() -> _Java:
    # If Python is killed instead, Java reads the end of its input and stops.
    java = _Java()
    atexit.register(java.close)
    return java


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning("METEOR is left out: %s", reason)


def meteor(true: Captions, generated: Captions) -> float | None:
    """None without a working Java. No text may hold a line break or `|||`."""
    if shutil.which("java") is None:
        _warn_once("it needs Java, and there is no `java` on the PATH")
        return None
    with _turn:
        try:
            java = _java()
        except OSError as error:
            _warn_once(f"`java` does not start ({error.strerror})")
            return None
        deadline = threading.Timer(START_SECONDS + SECONDS_A_REPORT * len(true), java.meteor_p.kill)
        deadline.start()
        try:
            return float(java.compute_score(true, generated)[0])
        except BaseException as error:
            java.close()  # its next answer would belong to this question
            _java.cache_clear()
            if not isinstance(error, OSError | ValueError):
                raise
            _warn_once("Java stopped or did not answer in time; it needs about 1.5 GB of memory")
            return None
        finally:
            deadline.cancel()
