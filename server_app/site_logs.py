"""Shows simulated sites' logs in the terminal of the user, who owns them all.

They may name patients' files, so they enter no message, and none of the server's own files.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from client_app.site_folder import LOG
from fedsilo_core.errors import UserError
from fedsilo_core.logs import TERMINAL_ONLY, log

_LINE = re.compile(r"^\S+ \S+ (WARNING|ERROR) (.*)$", re.MULTILINE)


class SitesRefuse(UserError):
    """Its text is the sites' own, and so for the terminal only."""


class SiteLogs:
    def __init__(self, site_folders: Path) -> None:
        self._folders = site_folders
        logs = site_folders.glob(f"*/{LOG}")
        self._read = {path.parent.name: path.stat().st_size for path in logs}
        self._shown: set[tuple[str, str]] = set()

    def relay(self, site: str) -> None:
        """Repeat a site's new warnings and errors, each once."""
        for _, message in self._new_lines(site):
            if (site, message) not in self._shown:
                self._shown.add((site, message))
                log.warning("%s: %s", site, message, extra=TERMINAL_ONLY)

    def last_error(self, site: str) -> str | None:
        errors = [message for level, message in self._new_lines(site) if level == "ERROR"]
        return errors[-1] if errors else None

    def _new_lines(self, site: str) -> Iterator[tuple[str, str]]:
        if (path := self._folders / site / LOG).exists():
            with path.open("rb") as file:
                file.seek(self._read.get(site, 0))
                text = file.read().decode(errors="replace")
                self._read[site] = file.tell()
            yield from _LINE.findall(text)
