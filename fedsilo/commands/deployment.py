"""The commands that set up and run a federation of real sites."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

CoordinatorArgument = Annotated[Path, typer.Argument(metavar="KIT", help="The coordinator's kit.")]


def provision(
    host: Annotated[
        str,
        typer.Option(metavar="HOST[:PORT]", help="Where sites call; the port is 8443 if unset."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the kits.")],
    sites: Annotated[
        str,
        typer.Option(metavar="A,B,C", help="For a trial: also make these sites' kits and keys."),
    ] = "",
    experiment: Annotated[
        str | None, typer.Option(help="For a trial: take the sites and their data from this.")
    ] = None,
) -> None:
    """Make the coordinator's kit, and for a trial, the sites' too."""
    from fedsilo import deploying

    names = [name.strip() for name in sites.split(",") if name.strip()]
    _print(made := deploying.provision(host, out, names, experiment))
    print(f"The coordinator's kit is {out / 'coordinator'}")
    if sites_made := made.keys() - {"coordinator"}:
        print(f"Each site's kit is beside it; {out / min(sites_made) / 'site.toml'} names its data")


def join(
    federation: Annotated[Path, typer.Argument(help="The coordinator's federation.toml.")],
    out: Annotated[Path, typer.Option(metavar="KIT", help="This site's kit, new or existing.")],
    name: Annotated[str | None, typer.Option(help="The site's name, for a new kit.")] = None,
) -> None:
    """Make a site's own kit and key, or update its list of sites."""
    from fedsilo import deploying

    _print(deploying.join(federation, out, name))
    print("Confirm these fingerprints with their owners, by another way than the file came")
    print(f"The coordinator needs {out / 'site.pub'} alone; {out / 'site.toml'} names the data")


def enrol(
    kit: CoordinatorArgument,
    public_key: Annotated[Path, typer.Argument(help="The site.pub that the site handed over.")],
) -> None:
    """Admit a site to the federation."""
    from fedsilo import deploying

    _print(deploying.enrol(kit, public_key))
    print(f"Every site now needs the new {kit / 'federation.toml'}")


def revoke(kit: CoordinatorArgument, name: str) -> None:
    """Shut a site out of the federation."""
    from fedsilo import deploying

    _print(deploying.revoke(kit, name))
    print(f"{name} is revoked. The other sites should get the new {kit / 'federation.toml'}")


def coordinator(
    kit: CoordinatorArgument,
    listen: Annotated[
        str | None, typer.Option(metavar="IP", help="Listen on this address of the machine alone.")
    ] = None,
) -> None:
    """Serve the sites of a deployment."""
    from fedsilo import deploying

    with contextlib.suppress(KeyboardInterrupt):
        deploying.coordinator(kit, listen)


def site(kit: Annotated[Path, typer.Argument(help="This site's kit.")]) -> None:
    """Check this site's data, then take part in the coordinator's runs."""
    from fedsilo import deploying

    with contextlib.suppress(KeyboardInterrupt):
        deploying.site(kit)


def _print(fingerprints: Mapping[str, str]) -> None:
    for name, fingerprint in sorted(fingerprints.items()):
        print(f"{fingerprint}  {name}")
