"""A site's one key pair: P-384, as Flower's node authentication needs, in OpenSSH's formats."""

import base64
import hashlib
import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedsilo_core.errors import UserError
from fedsilo_core.files import naming_unreadable

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey
_ECDSA = ec.ECDSA(hashes.SHA384())


def write_secret(path: Path, content: bytes) -> None:
    """Mode 600 from the first byte. It never replaces a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def make_key(path: Path, form: PrivateFormat = PrivateFormat.OpenSSH) -> PrivateKey:
    key = ec.generate_private_key(ec.SECP384R1())
    write_secret(path, key.private_bytes(Encoding.PEM, form, serialization.NoEncryption()))
    return key


def read_key(path: Path, form: PrivateFormat = PrivateFormat.OpenSSH) -> PrivateKey:
    is_ssh = form is PrivateFormat.OpenSSH
    load = serialization.load_ssh_private_key if is_ssh else serialization.load_pem_private_key
    with naming_unreadable(path):
        if path.stat().st_mode & 0o077:
            raise UserError(f"other accounts can open {path}; run `chmod 600` on it")
        content = path.read_bytes()
    try:
        key = load(content, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PrivateKey):
        raise UserError(f"{path} is not an elliptic-curve private key without a passphrase")
    return key


def public_text(key: PublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def parse_public(text: str) -> PublicKey:
    """Raises `ValueError`."""
    if "PRIVATE KEY" in text:
        raise ValueError("this is a private key, which must never leave its site")
    try:
        key = serialization.load_ssh_public_key(text.strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey):
        raise ValueError("expected a public key, one line that starts with 'ecdsa-sha2-nistp384'")
    return key


def fingerprint(public: str) -> str:
    """As `ssh-keygen -l` prints it."""
    digest = hashlib.sha256(base64.b64decode(public.split()[1])).digest()
    return "SHA256:" + base64.b64encode(digest).decode().rstrip("=")


def sign(key: PrivateKey, content: bytes) -> str:
    return key.sign(content, _ECDSA).hex()


def is_signed(public: str, content: bytes, signature: str) -> bool:
    try:
        parse_public(public).verify(bytes.fromhex(signature), content, _ECDSA)
    except (InvalidSignature, ValueError):
        return False
    return True
