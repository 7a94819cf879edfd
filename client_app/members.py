"""`federation.toml`: the public facts of a federation, of which every kit holds a copy."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Self, cast
from urllib.parse import urlsplit

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import field_validator

from data.dataset import RESERVED_NAME
from fedsilo_core.errors import UserError
from fedsilo_core.files import FORMAT, check_format, read_toml, write_atomically
from fedsilo_core.keys import PublicKey, fingerprint, parse_public, public_text
from fedsilo_core.settings import Count, Settings

MEMBERS_FILE = "federation.toml"
COORDINATOR = "coordinator"
DEFAULT_PORT = 8443
_HEADING = "# The coordinator's address and certificate, and the sites' keys. Nothing is secret.\n"


def check_site_names(names: Iterable[str]) -> None:
    """They name folders and rows of results. Raises `ValueError`."""
    seen = set()
    for name in names:
        if not re.fullmatch(r"\w[\w .-]{0,63}", name) or name.casefold() == RESERVED_NAME:
            raise ValueError(
                f"a site cannot be called '{name}': use up to 64 letters, digits, spaces, "
                f"dots and hyphens, and not the word '{RESERVED_NAME}'"
            )
        if name.casefold() in seen:
            raise ValueError(f"two sites are called '{name}', or differ only in case")
        seen.add(name.casefold())


class Members(Settings):
    format: Count = FORMAT
    address: str = f"localhost:{DEFAULT_PORT}"
    ca: str = ""
    """The certificate, in PEM, that vouches for the coordinator."""
    sites: dict[str, str] = {}
    """Public keys, by name."""

    @field_validator("address")
    @classmethod
    def _is_host_and_port(cls, address: str) -> str:
        found = re.fullmatch(r"([a-z0-9.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?", address.lower())
        if not found or not 0 < (port := int(found[2] or DEFAULT_PORT)) < 2**16:
            raise ValueError(f"expected HOST or HOST:PORT, such as fl.example.org, not '{address}'")
        return f"{found[1]}:{port}"

    @field_validator("ca")
    @classmethod
    def _is_a_certificate(cls, text: str) -> str:
        try:
            return text and _certificate(text).public_bytes(Encoding.PEM).decode()
        except ValueError:
            raise ValueError("this is not a whole certificate; get the file again") from None

    @field_validator("sites")
    @classmethod
    def _bind_one_key_to_one_name(cls, sites: dict[str, str]) -> dict[str, str]:
        check_site_names(sites)
        owners: dict[str, str] = {}
        for name, text in sorted(sites.items()):
            if (owner := owners.setdefault(public_text(parse_public(text)), name)) != name:
                raise ValueError(f"'{owner}' and '{name}' cannot have the same key")
        return {name: key for key, name in owners.items()}

    @property
    def host(self) -> str:
        return str(urlsplit(f"//{self.address}").hostname)

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(key) for name, key in self.sites.items()}

    @property
    def all_fingerprints(self) -> dict[str, str]:
        """With that of the coordinator's CA: all that a site must confirm."""
        key = cast(PublicKey, _certificate(self.ca).public_key())
        return {COORDINATOR: fingerprint(public_text(key))} | self.fingerprints

    @classmethod
    def read(cls, path: Path, *, needs_ca: bool = True) -> Self:
        values = read_toml(path)
        if needs_ca and not values.get("ca"):
            raise UserError(f"{path} is not a coordinator's {MEMBERS_FILE}: it has no `ca`")
        check_format(values.get("format"), path)
        try:
            return cls.parse(values)
        except UserError as mistake:
            raise UserError(f"{path}: {mistake}") from None

    def write(self, path: Path) -> None:
        text = _HEADING + tomli_w.dumps(self.dump(), multiline_strings=True)
        write_atomically(path, text.encode())


def _certificate(text: str) -> x509.Certificate:
    certificate = x509.load_pem_x509_certificate(
        "\n".join(map(str.strip, text.splitlines())).encode()
    )
    if not isinstance(certificate.public_key(), PublicKey):
        raise ValueError("not an elliptic-curve key")
    return certificate
