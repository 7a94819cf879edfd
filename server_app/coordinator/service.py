"""Runs the SuperLink and its front, and keeps the SuperLink's nodes equal to the kit's sites.

The SuperLink has no executor: a run that another account submits over loopback never starts.
It keeps its state in memory, so no site's update reaches the coordinator's disk.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from client_app.flower_internals import Control, LinkError
from client_app.members import Members
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.locks import held_alone
from fedsilo_core.logs import log
from server_app.coordinator import certificates, front
from server_app.coordinator.kit import CoordinatorKit
from server_app.superlinks import QUIET, free_port, last_words

_SECONDS_TO_START = 120
_SECONDS_TO_STOP = 3
_SECONDS_BETWEEN_LOOKS = 1
_PR_SET_PDEATHSIG = 1


def serve(kit: CoordinatorKit, listen: str | None = None) -> None:
    """Until it is interrupted."""
    nginx, members, folder = front.find_nginx(), kit.members(), kit.running
    addresses = front.listening_addresses(members, listen)
    with held_alone(kit.path / ".coordinator.lock", f"the coordinator of {kit.path} runs already"):
        shutil.rmtree(folder, ignore_errors=True)
        certificate = certificates.issue(kit.ca_key, members.ca, members.host, folder / front.KEY)
        (folder / front.CERTIFICATE).write_text(certificate)
        (folder / front.CA).write_text(members.ca)
        kit.announce(port := free_port())
        (folder / front.CONFIGURATION).write_text(
            front.configuration(addresses, members.port, port)
        )
        with _running(_superlink_command(kit, port), kit, "superlink") as superlink:
            nodes = Nodes(kit, Control(kit.superlink()[0], members.ca))
            superlink.wait_until(nodes.match_kit)  # first, or a site that calls would be refused
            with _running(front.command(nginx, folder), kit, "nginx") as proxy:
                proxy.wait_until((folder / "nginx.pid").exists)
                log.info(
                    "listening for sites on %s, port %d", " and ".join(addresses), members.port
                )
                while True:
                    time.sleep(_SECONDS_BETWEEN_LOOKS)
                    superlink.require_alive()
                    proxy.require_alive()
                    nodes.match_kit()


class Nodes:
    def __init__(self, kit: CoordinatorKit, control: Control) -> None:
        self._kit, self._control = kit, control
        self._said: set[str] = set()

    def match_kit(self) -> bool:
        """Whether the SuperLink answered."""
        try:
            registered = self._control.registered()
            self._match(self._kit.members(), registered)
        except UserError as mistake:
            self._warn_once(f"{mistake}; the sites stay as they were")
        except LinkError:
            return False
        return True

    def _match(self, members: Members, registered: dict[str, int]) -> None:
        for key in registered.keys() - members.sites.values():
            self._control.unregister(registered[key])
            log.info("a key that is not enrolled is now refused")
        for name, key in members.sites.items():
            if key not in registered:
                try:
                    self._control.register(name, key)
                    log.info("%s may connect", name)
                except LinkError:
                    self._warn_once(f"{name}'s key was revoked before; restart to accept it again")

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)


class Child:
    def __init__(self, process: subprocess.Popen[bytes], log_file: Path) -> None:
        self._process, self._log_file = process, log_file

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            raise RunFailed(f"{self._log_file.stem} has stopped: {last_words(self._log_file)}")

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while not is_ready():
            self.require_alive()
            if time.monotonic() > deadline:
                raise RunFailed(f"{self._log_file.stem} did not start; see {self._log_file}")
            time.sleep(0.1)


def _superlink_command(kit: CoordinatorKit, port: int) -> list[str]:
    return [
        str(Path(sysconfig.get_path("scripts"), "flower-superlink")),
        *("--host", "127.0.0.1", "--port", str(port), "--enable-supernode-auth"),
        *("--ssl-ca-certfile", front.CA, "--ssl-certfile", front.CERTIFICATE),
        *("--ssl-keyfile", front.KEY, "--isolation", "process"),
        *("--superexec-auth-secret-file", str(kit.secret_file)),
    ]


@contextlib.contextmanager
def _running(command: Sequence[str], kit: CoordinatorKit, name: str) -> Iterator[Child]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FLWR_")}
    own = {"FLWR_HOME": str(kit.running), "FLWR_LOG_LEVEL": "WARNING"}
    with (log_file := kit.path / f"{name}.log").open("ab") as output:
        process = subprocess.Popen(
            command,
            cwd=kit.running,
            env=inherited | QUIET | own,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            preexec_fn=_end_with_parent,
        )
    try:
        yield Child(process, log_file)
    finally:
        process.terminate()
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()


def _end_with_parent() -> None:
    """Even `kill -9` of the coordinator must not leave its port open."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
