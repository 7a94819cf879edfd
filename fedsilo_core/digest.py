"""Digests with which the server and a site confirm that they mean the same thing."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SITE_PACKAGES = ("client_app", "strategies", "models", "data", "fedsilo_core")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def full_digest(*parts: str | bytes) -> str:
    """SHA-256 of the parts, each after its length."""
    hashed = hashlib.sha256()
    for part in parts:
        content = part.encode() if isinstance(part, str) else part
        hashed.update(len(content).to_bytes(8))
        hashed.update(content)
    return hashed.hexdigest()


def files_digest(paths: Iterable[Path]) -> str:
    """Of the files' contents, in order. Their names do not count."""
    return full_digest(*(full_digest(path.read_bytes()) for path in paths))


@functools.cache
def code_digest() -> str:
    """Of the code that runs at a site. Line endings do not count."""
    files = (path for package in SITE_PACKAGES for path in (ROOT / package).rglob("*.py"))
    return digest({path.relative_to(ROOT).as_posix(): path.read_text("utf-8") for path in files})
