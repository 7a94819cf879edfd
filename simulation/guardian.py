"""Runs a SuperLink, Ray and one `flwr run`, and ends all that they started when its input closes.

The launcher holds the other end of that pipe, so even `kill -9` of it leaves nothing running.
The SuperLink starts at once, and the rest when a line of JSON has come with their commands.
Usage: python guardian.py FOLDER PORT
"""

import contextlib
import io
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

_SECONDS_TO_START = 120


def serve(port: str, orders: queue.Queue[dict[str, Any]], released: threading.Event) -> None:
    superlink = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    started = [_start([*superlink, "--port", port])]

    def wait(is_over: Callable[[], bool]) -> bool:
        """False if it never will be."""
        while not is_over():
            if released.wait(0.05) or any(process.poll() is not None for process in started):
                return False
        return True

    if not wait(lambda: not orders.empty()):
        return
    order, deadline = orders.get(), time.monotonic() + _SECONDS_TO_START
    if order["ray"]:
        started.append(_start(order["ray"], **order["workers"]))
    if wait(lambda: _is_listening(int(port)) or time.monotonic() > deadline):
        started.append(_start(order["run"]))
        wait(lambda: False)


def _start(command: list[str], **variables: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | variables)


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
    folder, port = sys.argv[1:]
    orders: queue.Queue[dict[str, Any]] = queue.Queue()
    released = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: released.set())

    def listen() -> None:
        try:
            for line in io.FileIO(0):  # sys.stdin's lock would be held at exit
                orders.put(json.loads(line))
        finally:
            released.set()

    threading.Thread(target=listen, daemon=True).start()
    try:
        serve(port, orders, released)
    finally:
        end_session(os.getsid(0))
        # Otherwise the launcher is still there: it reads Flower's last words, then cleans up.
        if released.is_set():
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
