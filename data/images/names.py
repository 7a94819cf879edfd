"""From an image's name in an annotation to its file, across Windows, macOS and Linux."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from data.browsing import names_in
from data.dataset import folded
from fedsilo_core.errors import UserError

_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
_BESIDE_IMAGES = (".txt", ".xml", ".json")
_is_file = os.path.isfile  # unlike Path's, it raises for no name, however long


class ImageFinder:
    """The exact name comes first. Else case, Unicode's composition and the extension may differ."""

    def __init__(self, folders: Sequence[Path], *, moved: bool = True) -> None:
        """If the images were `moved`, the end of an absolute path is looked for in the folders."""
        self._folders = [folder for folder in folders if folder.is_dir()] or folders[:1]
        self._moved = moved
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def path_of(self, name: str) -> Path:
        """For an image that is not there, the path where it should be."""
        return self.find(name) or self._folders[0] / name.replace("\\", "/")

    def find(self, name: str) -> Path | None:
        name = name.strip().replace("\\", "/")
        for folder in self._folders:
            if _is_file(path := folder / name):
                return path
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if _ABSOLUTE.match(name):
            tries = [(Path("/"), parts)]
            tries += [(self._folders[0], parts[n:]) for n in range(1, len(parts)) if self._moved]
        else:
            tries = [(folder, parts) for folder in self._folders]
        return next(filter(None, (self._alike(folder, parts) for folder, parts in tries)), None)

    def _alike(self, path: Path, parts: list[str]) -> Path | None:
        for part in parts:
            names = [part] if part == ".." else self._listing(path).get(folded(part), [])
            if len(names) > 1 and part not in names:
                raise UserError(f"'{part}' may be {' or '.join(names)} in {path}; write it in full")
            if not names:
                return None
            path /= part if part in names else names[0]
        return path if _is_file(path) else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = defaultdict(list)
            with suppress(PermissionError):  # opening the image will name that cause
                for name in names_in(folder):
                    listing[key := folded(name)].append(name)
                    stem, _, extension = key.rpartition(".")
                    # The last number of a DICOM UID is no extension.
                    if stem and not extension.isdigit() and not key.endswith(_BESIDE_IMAGES):
                        listing[stem].append(name)
        return self._listings[folder]
