"""Runs a SuperLink and one `flwr run`, and ends all that they started when its input closes.

The launcher holds the other end of that pipe, so even `kill -9` of it leaves nothing running.
Usage: python guardian.py FOLDER PORT FLWR_RUN_ARGUMENT…
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil

_SECONDS_TO_START = 120


def serve(port: str, arguments: list[str], released: threading.Event) -> None:
    superlink = subprocess.Popen(
        ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", port],
        stdin=subprocess.DEVNULL,
    )
    deadline = time.monotonic() + _SECONDS_TO_START
    while superlink.poll() is None and not _is_listening(int(port)):
        if released.wait(0.05) or time.monotonic() > deadline:
            return
    if superlink.poll() is None:
        run = subprocess.Popen(["flwr", "run", *arguments], stdin=subprocess.DEVNULL)
        while run.poll() is None and superlink.poll() is None and not released.is_set():
            time.sleep(0.05)


def end_session(session: int) -> None:
    """Kill the other processes of a session, and their children. Orphans keep their session."""
    while found := _members(session):
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _members(session: int) -> set[psutil.Process]:
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session:
                found |= {process, *process.children(recursive=True)}
    living = set()
    for process in found:
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                living.add(process)
    return living


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    folder, port, *arguments = sys.argv[1:]
    released = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: released.set())

    def wait_for_release() -> None:
        os.read(0, 1)
        released.set()

    threading.Thread(target=wait_for_release, daemon=True).start()
    try:
        serve(port, arguments, released)
    finally:
        end_session(os.getsid(0))
        # Otherwise the launcher is still there: it reads Flower's last words, then cleans up.
        if released.is_set():
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
