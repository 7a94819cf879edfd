"""The federation's own CA, and the certificate that it gives the coordinator at each start."""

import contextlib
import datetime
import ipaddress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsilo_core.errors import UserError
from fedsilo_core.keys import PrivateKey, make_key, read_key

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_ALLOWANCE = datetime.timedelta(days=1)
_CA_NAME = "fedsilo federation CA"
_USES = (
    "digital_signature", "content_commitment", "key_encipherment", "data_encipherment",
    "key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only",
)  # fmt: skip


def make_ca(key_file: Path) -> str:
    """Writes its key, and returns its certificate in PEM."""
    key = make_key(key_file, PrivateFormat.PKCS8)
    return _signed(
        _outline(_CA_NAME, key, "key_cert_sign").add_extension(
            x509.BasicConstraints(ca=True, path_length=0), critical=True
        ),
        key,
    )


def issue(ca_key_file: Path, ca: str, host: str, key_file: Path) -> str:
    """Likewise, for the host that sites call, and for the hop over loopback behind the front."""
    ca_key = read_key(ca_key_file, PrivateFormat.PKCS8)
    if x509.load_pem_x509_certificate(ca.encode()).public_key() != ca_key.public_key():
        raise UserError(f"{ca_key_file} is not the key of the kit's certificate")
    names = [_alternative(name) for name in dict.fromkeys([host, "localhost", "127.0.0.1"])]
    key = make_key(key_file, PrivateFormat.PKCS8)
    return _signed(
        _outline("fedsilo coordinator", key, "digital_signature")
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False),
        ca_key,
    )


def _outline(subject: str, key: PrivateKey, use: str) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder(
            _name(_CA_NAME), _name(subject), key.public_key(), x509.random_serial_number()
        )
        .not_valid_before(now - _CLOCK_ALLOWANCE)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.KeyUsage(**{name: name == use for name in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _signed(outline: x509.CertificateBuilder, ca_key: PrivateKey) -> str:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    certificate = outline.add_extension(issuer, critical=False).sign(ca_key, hashes.SHA384())
    return certificate.public_bytes(Encoding.PEM).decode()


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common)])


def _alternative(host: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(host))
    return x509.DNSName(host)
