"""Pairwise masks (Bonawitz et al. 2017, without the recovery of lost members).

Sites i and j agree on a secret by X25519, and expand it by HKDF and AES-CTR into a stream mᵢⱼ.
Site i sends xᵢ + Σ_{j>i} mᵢⱼ − Σ_{j<i} mᵢⱼ, which wraps around, so only the sum means anything.
"""

from collections.abc import Mapping

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsilo_core.wire import Tensors

_BLOCK = bytes(2**18)  # of the stream at a time, so that it stays in the cache


def add_masks(
    vectors: Tensors, site: str, secret: X25519PrivateKey, public: Mapping[str, str], cohort: bytes
) -> None:
    """In place. Masks cancel only among sites that were shown the same `cohort`."""
    for peer in public.keys() - {site}:
        shared = secret.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(public[peer])))
        combine = np.add if site < peer else np.subtract
        for name, vector in vectors.items():
            key = HKDF(hashes.SHA256(), 32, salt=cohort, info=name.encode()).derive(shared)
            stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
            values = vector.numpy()
            count = len(_BLOCK) // values.itemsize
            for start in range(0, len(values), count):
                part = values[start : start + count]
                mask = np.frombuffer(stream.update(_BLOCK), values.dtype.newbyteorder("<"))
                combine(part, mask[: len(part)], out=part)
