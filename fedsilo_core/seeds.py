"""Seeds that depend on names and counters alone, never on what ran before."""

import hashlib
import json

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed for one use, such as `derive_seed(seed, site, step, "views")`."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))
