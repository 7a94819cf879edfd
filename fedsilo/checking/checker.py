"""From a file to the result: the run's own checks, then the pixels, then the contact sheet."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from client_app.site_folder import SITE_FILE, SiteFile, SiteFolder
from fedsilo.checking.experiments import survey_experiment
from fedsilo.checking.pixels import check_pixels
from fedsilo.checking.result import Check
from fedsilo.checking.sheet import draw_sheet
from fedsilo.checking.sites import check_kit, survey_site
from fedsilo.checking.survey import noting_refusal
from fedsilo_core.errors import UserError
from fedsilo_core.logs import log
from server_app.coordinator.provisioning import PUBLIC_KEY_FILE
from server_app.experiment_file import DEMO, read_values


def check(
    path: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    sheet: str | Path | None = None,
    progress: bool = False,
) -> Check:
    """Read all data of an experiment file, a demo, a site's file or a site's kit.

    `settings` overrides the file, as in `run`. `sheet` names a PNG file for the contact sheet.
    What would stop training is in the result's `refusals`; `UserError` is raised only if the file
    itself cannot be understood.
    """
    sheet = Path(sheet).expanduser().absolute() if sheet else None
    if sheet and sheet.suffix.lower() != ".png":
        raise UserError(f"the contact sheet is a PNG file, so its name cannot be {sheet.name}")
    with tempfile.TemporaryDirectory(prefix="fedsilo-check-") as for_demo_data:
        values, file = read_values(_file_of(path), settings or {}, Path(for_demo_data))
        is_site = "train" in values or (file.name == SITE_FILE and "task" not in values)
        if not is_site:
            found = survey_experiment(values, file)
        elif file.name == SITE_FILE and not settings:
            found = survey_site(SiteFolder(file.parent).read_file())
        else:
            found = survey_site(SiteFile.parse({"name": file.stem} | values, folder=file.parent))
        _check_pixels(found, is_site, progress)
        if file.name == SITE_FILE and file.with_name(PUBLIC_KEY_FILE).exists():
            check_kit(found, SiteFolder(file.parent, deployed=True))
        if sheet and any(one.images for one in found.sets):
            _save_sheet(found, sheet)
    return found


def _file_of(path: str | Path) -> str | Path:
    """A folder stands for the site's file in it."""
    with suppress(OSError):  # reading the file names that cause
        if (folder := Path(path).expanduser()).is_dir():
            if (folder / SITE_FILE).exists():
                return folder / SITE_FILE
            if not str(path).startswith(DEMO):
                raise UserError(
                    f"{folder} is a folder, and no site's kit; name an experiment or a site's file"
                )
    return path


def _check_pixels(found: Check, is_site: bool, progress: bool) -> None:
    """A deployed site decodes all before it connects, so for it such damage counts too."""
    already_refused = bool(found.refusals)
    for one in check_pixels(found.sets, progress=progress):
        if one.split in ("val", "test"):
            one.dataset.notes.append("this set gets no scores until its damaged images are removed")
        if is_site and not already_refused:
            with noting_refusal(found, one.name):
                one.dataset.require_usable(one.path)


def _save_sheet(found: Check, path: Path) -> None:
    try:
        draw_sheet(found.sets, path, synthetic=found.synthetic)
        found.sheet = path
    except OSError as error:
        log.warning("cannot write the contact sheet %s: %s", path, error.strerror)
