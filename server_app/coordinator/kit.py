"""The coordinator's kit: its CA, the enrolled sites, and how to reach its SuperLink."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from client_app.members import MEMBERS_FILE, Members
from fedsilo_core.errors import UserError, unknown_name
from fedsilo_core.files import read_text, write_atomically
from fedsilo_core.keys import write_secret

CA_KEY = "ca.key"


class CoordinatorKit:
    def __init__(self, path: Path) -> None:
        self.path = path = path.expanduser().resolve()
        self.members_file = path / MEMBERS_FILE
        self.ca_key = path / CA_KEY
        self.running = path / "running"
        """What the coordinator writes anew at each start."""
        self.secret_file = self.running / "executor.secret"
        self._port_file = self.running / "superlink.port"
        try:
            self.ca_key.stat()
        except OSError as error:
            raise UserError(
                f"{path} is not a coordinator's kit ({CA_KEY}: {error.strerror}); "
                "`fedsilo provision` makes one, in the folder 'coordinator'"
            ) from None

    def members(self) -> Members:
        return Members.read(self.members_file)

    def enrol(self, name: str, key: str) -> None:
        with self._editing() as sites:
            if sites.setdefault(name, key) != key:
                raise UserError(f"'{name}' is enrolled with another key; revoke that one first")

    def revoke(self, name: str) -> None:
        with self._editing() as sites:
            if not sites.pop(name, None):
                raise UserError(unknown_name("site", name, sites))

    def announce(self, port: int) -> None:
        """Where the SuperLink will listen, and a new secret for who may execute its runs."""
        write_secret(self.secret_file, secrets.token_hex(32).encode())
        write_atomically(self._port_file, str(port).encode())

    def superlink(self) -> tuple[str, bytes]:
        """Its address on loopback, and that secret."""
        if not self._port_file.exists():
            raise UserError("it has not been started")
        return f"127.0.0.1:{read_text(self._port_file)}", read_text(self.secret_file).encode()

    @contextmanager
    def _editing(self) -> Iterator[dict[str, str]]:
        with filelock.FileLock(self.path / ".members.lock"):
            members = self.members()
            yield (sites := dict(members.sites))
            Members.parse(members.dump() | {"sites": sites}).write(self.members_file)
