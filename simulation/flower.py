"""A private SuperLink, Ray node and `flwr run`. This needs no PyTorch, so it can start first."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from server_app.superlinks import free_port, last_words
from simulation import guardian, stage
from simulation.machine import VISIBLE_GPUS

_waiting: list["Flower"] = []


class Flower:
    def __init__(self, ray_address: str | None) -> None:
        """Starts the SuperLink, and returns at once."""
        # Ray puts its sockets in this folder, and their paths must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="fedsilo-", dir="/tmp"))
        self._log = self.folder / "flower.log"
        port, self._ray_port = free_port(), None if ray_address else free_port()
        try:
            stage.copy_app(self.folder / "app")
            environment = stage.private_environment(self.folder, port, own_ray=not ray_address)
            environment["RAY_ADDRESS"] = ray_address or f"127.0.0.1:{self._ray_port}"
            with self._log.open("wb") as output:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", guardian.__file__, str(self.folder), str(port)],
                    bufsize=0,
                    cwd=self.folder / "home",  # Ray puts it first on its workers' import path
                    env=environment,
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    @classmethod
    def take(cls, ray_address: str | None) -> "Flower":
        return _waiting.pop() if _waiting else cls(ray_address)

    def submit(self, config: str, clients: int, threads: int, cards: Sequence[str]) -> None:
        """`cards` names each client's GPU. Ray's shares of a card are all alike, so it is told
        of one GPU for each client, and a card that takes three clients is listed three times.
        """
        run = ["flwr", "run", str(self.folder / "app"), stage.CONNECTION, "--stream"]
        run += ["-c", f'jobs="{self.folder}"', "--federation-config", config]
        head = [sys.executable, "-P", str(Path(__file__).with_name("ray_head.py"))]
        head += map(str, (self._ray_port, clients * threads, len(cards)))
        workers = {VISIBLE_GPUS: ",".join(cards), **dict.fromkeys(stage.THREADS, str(threads))}
        order = {"run": run, "ray": self._ray_port and head, "workers": workers}
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `is_running` will tell
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def is_running(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        return last_words(self._log)

    def close(self) -> None:
        try:
            self._process.communicate()
            guardian.end_session(self._process.pid)  # in case the guardian itself was killed
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)


@contextlib.contextmanager
def head_start(ray_address: str | None, *, wanted: bool = True) -> Iterator[None]:
    """Start a SuperLink for `Flower.take`, while the caller imports PyTorch and makes its plan."""
    if not wanted or _waiting:
        yield
        return
    _waiting.append(Flower(ray_address))
    try:
        yield
    finally:
        while _waiting:
            _waiting.pop().close()
