"""Makes kits: the coordinator's, and a site's, beside it for a trial or at the site itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from client_app.members import COORDINATOR, MEMBERS_FILE, Members, check_site_names
from client_app.messages import LEAST_COHORT
from client_app.site_folder import KEY_FILE, SITE_FILE
from fedsilo_core.errors import UserError
from fedsilo_core.files import naming_unwritable, read_text
from fedsilo_core.keys import make_key, parse_public, public_text
from server_app.coordinator import certificates, templates
from server_app.coordinator.kit import CA_KEY

PUBLIC_KEY_FILE = "site.pub"


def provision(out: Path, address: str, sites: Mapping[str, dict[str, Any]]) -> None:
    """`sites` has, by name, the lines of each site's file that say where its data is."""
    members = Members.parse({"address": address})
    require_names([*sites])
    for name in (COORDINATOR, *sites):
        _require_room(out / name)
    keys = {
        name: make_site_kit(out / name, name, data, unmasked=len(sites) < LEAST_COHORT)
        for name, data in sites.items()
    }
    with _new_kit(out / COORDINATOR, COORDINATOR) as kit:
        ca = certificates.make_ca(kit / CA_KEY)
        members = Members(address=members.address, ca=ca, sites=keys)
        members.write(kit / MEMBERS_FILE)
    for name in sites:
        members.write(out / name / MEMBERS_FILE)


def make_site_kit(path: Path, name: str, data: dict[str, Any], *, unmasked: bool = False) -> str:
    """All but its `federation.toml`. Returns its public key."""
    require_names([name])
    _require_room(path)
    with _new_kit(path, "site") as kit:
        key = public_text(make_key(kit / KEY_FILE).public_key())
        (kit / PUBLIC_KEY_FILE).write_text(f"{key} {name}\n", "utf-8")
        (kit / SITE_FILE).write_text(templates.site_file(name, data, unmasked=unmasked), "utf-8")
    return key


def read_public_key(path: Path) -> tuple[str, str]:
    """The name, which follows the key on its line, and the key."""
    text = read_text(path)
    try:
        key = public_text(parse_public(" ".join(text.split())))
    except ValueError as mistake:
        raise UserError(f"{path}: {mistake}") from None
    if not (name := " ".join(text.split()[2:])):
        raise UserError(f"{path} does not name its site; write the name after the key")
    require_names([name])
    return name, key


def require_names(names: list[str]) -> None:
    if spaced := [name for name in names if name != " ".join(name.split())]:
        raise UserError(f"a site cannot be called '{spaced[0]}': use single spaces, between words")
    try:
        check_site_names([*names, COORDINATOR])
    except ValueError as mistake:
        is_taken = COORDINATOR in map(str.casefold, names)
        raise UserError(
            f"a site cannot be called '{COORDINATOR}'" if is_taken else mistake
        ) from None


def _require_room(path: Path) -> None:
    with naming_unwritable(path):
        if path.is_file() or any(file.name != MEMBERS_FILE for file in path.glob("*")):
            raise UserError(f"{path} is not empty, and may hold keys; choose another folder")


@contextmanager
def _new_kit(path: Path, command: str) -> Iterator[Path]:
    """In place, since the folder may be all that this account can write to."""
    with naming_unwritable(path):
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
        templates.write_unit(path, command)
        yield path
