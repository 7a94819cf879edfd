"""Kits, and the two ends of a deployment, from Python."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from client_app.members import COORDINATOR, MEMBERS_FILE, Members
from client_app.messages import LEAST_COHORT
from client_app.site_folder import SITE_FILE, SiteFolder
from fedsilo.checking import check, print_check
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.keys import fingerprint, public_text
from fedsilo_core.locks import held_alone
from fedsilo_core.logs import PrintableFormat, log, logging_to
from models.registry import make_task
from server_app.coordinator import provisioning
from server_app.coordinator.kit import CoordinatorKit
from server_app.experiment_file import load_experiment
from server_app.opening import write_demo_data


def provision(
    host: str, out: str | Path, sites: Sequence[str] = (), experiment: str | Path | None = None
) -> dict[str, str]:
    """Write `out/coordinator`, and for a trial, a kit for each site. Gives their fingerprints.

    `host` is how sites reach the coordinator, as HOST or HOST:PORT. With an `experiment`, the
    sites are its own, and their files name its data.
    """
    out = Path(out).expanduser().resolve()
    provisioning.require_names(list(sites))
    data = _data_of(experiment, sites, out) if experiment else {name: {} for name in sites}
    provisioning.provision(out, host, data)
    if 0 < len(data) < LEAST_COHORT:
        log.warning(
            "masking takes %d sites, so these kits let the coordinator see each update",
            LEAST_COHORT,
        )
    return CoordinatorKit(out / COORDINATOR).members().all_fingerprints


def join(federation: str | Path, out: str | Path, name: str | None = None) -> dict[str, str]:
    """At a site: make its kit and key, or give the kit a newer `federation.toml`.

    Gives the fingerprints of the site and of all that it now trusts.
    """
    source = Path(federation).expanduser()
    members = Members.read(source / MEMBERS_FILE if source.is_dir() else source)
    folder = SiteFolder(Path(out).expanduser().resolve(), deployed=True)
    if not folder.has_key():
        if not name:
            raise UserError(f"{folder.path} is not a site's kit yet; give the site a --name")
        provisioning.make_site_kit(folder.path, name, {})
    own, key = folder.read_name(), public_text(folder.key().public_key())
    if name not in (None, own):
        raise UserError(f"{folder.path} is the kit of '{own}', not of '{name}'")
    kept = folder.path / MEMBERS_FILE
    if kept.exists() and folder.members().ca != members.ca:
        raise UserError(
            f"{source} is of another coordinator than this kit trusts. If that is meant, delete "
            f"{kept}, and join again"
        )
    members.write(kept)
    if members.sites.get(own, key) != key:
        log.warning("the coordinator lists another key under '%s', and must revoke it", own)
    return members.all_fingerprints | {own: fingerprint(key)}


def enrol(kit: str | Path, public_key: str | Path) -> dict[str, str]:
    """Admit the site whose `site.pub` this is. Gives all fingerprints."""
    coordinator_kit = CoordinatorKit(Path(kit))
    coordinator_kit.enrol(*provisioning.read_public_key(Path(public_key).expanduser()))
    return coordinator_kit.members().all_fingerprints


def revoke(kit: str | Path, name: str) -> dict[str, str]:
    """A running coordinator drops the site within seconds. Gives the fingerprints of the rest."""
    coordinator_kit = CoordinatorKit(Path(kit))
    coordinator_kit.revoke(name)
    return coordinator_kit.members().all_fingerprints


def coordinator(kit: str | Path, listen: str | None = None) -> None:
    """Serve the sites until interrupted."""
    from server_app.coordinator.service import serve

    with _timed_log():
        serve(CoordinatorKit(Path(kit)), listen)


def site(kit: str | Path) -> None:
    """Check the site's data, then do the coordinator's work until interrupted."""
    from client_app.service import SiteService

    path = Path(kit).expanduser().resolve()
    folder = SiteFolder(path.parent if path.name == SITE_FILE else path, deployed=True)
    if not folder.has_key():
        raise UserError(f"{path} is not a site's kit; `fedsilo join` or `provision` makes one")
    service = SiteService(folder)
    with held_alone(folder.path / ".site.lock", f"the site of {folder.path} runs already"):
        print_check(found := check(folder.path, progress=True))
        sys.stdout.flush()
        if found.refusals:
            raise UserError("\n  ".join(["this site cannot take part:", *found.refusals]))
        with _timed_log():
            service.serve()


def _data_of(name: str | Path, chosen: Sequence[str], out: Path) -> dict[str, dict[str, Any]]:
    experiment = load_experiment(name, {}, out)
    if strangers := set(chosen) - experiment.sites.keys():
        raise UserError(unknown_name("site of the experiment:", min(strangers), experiment.sites))
    write_demo_data(experiment, make_task(experiment.spec))
    target = {"target": source.dump()} if (source := experiment.target.unlabelled) else {}
    return {
        site: data.model_dump(mode="json", by_alias=True, exclude_defaults=True) | target
        for site, data in experiment.sites.items()
        if not chosen or site in chosen
    }


@contextmanager
def _timed_log() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.INFO)
    handler.setFormatter(PrintableFormat("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    with logging_to(handler):
        yield
