"""Shows simulated sites' logs to the user, who owns them all. They never travel in a message."""

import re
from pathlib import Path

from client_app.site_folder import LOG
from fedsilo_core.logs import log
from server_app.checks import Rejected

_LINE = re.compile(r"^\S+ \S+ (WARNING|ERROR) (.*)$", re.MULTILINE)


class SiteLogs:
    def __init__(self, site_folders: Path) -> None:
        self._folders = site_folders
        self._read = {
            path.parent.name: path.stat().st_size for path in site_folders.glob(f"*/{LOG}")
        }
        self._shown: set[tuple[str, str]] = set()
        self._errors: dict[str, str] = {}

    def relay(self, site: str) -> None:
        """Repeat a site's new warnings, each once, and remember its last error."""
        path = self._folders / site / LOG
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._read.get(site, 0))
            text = file.read().decode(errors="replace")
            self._read[site] = file.tell()
        for level, message in _LINE.findall(text):
            if level == "ERROR":
                self._errors[site] = message
            elif (site, message) not in self._shown:
                self._shown.add((site, message))
                log.warning("%s: %s", site, message)

    def explain(self, site: str, rejection: Rejected) -> str:
        """The site's own words for a fault that it reported, or else the server's."""
        self.relay(site)
        return (rejection.fault and self._errors.pop(site, None)) or str(rejection)
