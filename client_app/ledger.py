"""A deployed site's record of all that has left it: a line of JSON for each message."""

import datetime
import json
import os
from pathlib import Path

from client_app.messages import Request
from fedsilo_core.digest import full_digest
from fedsilo_core.files import FORMAT
from fedsilo_core.wire import Packet

LEDGER = "ledger.jsonl"
_FRESH = (
    "trained with fresh randomness, not the run's seed: this round was masked before for "
    "another cohort, or a member of its cohort was lost"
)


def record(folder: Path, request: Request | None, kind: str, packet: Packet) -> None:
    """On disk before the message leaves. `fields` is all of it but the tensors."""
    fields = json.loads(packet.header)
    entry = {
        "format": FORMAT,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "run": request and request.run,
        "round": request and request.round,
        "kind": kind,
        "bytes": len(packet),
        "digest": full_digest(packet.header, packet.buffer),
        "fields": fields,
    }
    if request and request.cohort:
        entry["cohort"] = sorted(offer.site for offer in request.cohort)
    if fields.get("fresh"):
        entry["note"] = _FRESH
    with (folder / LEDGER).open("a+b") as file:
        if size := file.seek(0, os.SEEK_END):  # a power cut may have left a line unfinished
            file.write(b"\n" * (os.pread(file.fileno(), 1, size - 1) != b"\n"))
        file.write(json.dumps(entry).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
