"""A certificate authority of the federation's own, and the server's certificate."""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from feddl_torch.errors import SettingError

_AUTHORITY_DAYS, _SERVER_DAYS = 3650, 825
_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "feddl authority")])
_SERVER = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "feddl coordinator")])


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9-]{1,63}(\.[A-Za-z0-9-]{1,63})*", host):
            raise SettingError(
                f"a host is one bare name or address, without https:// or a port; not {host!r}"
            ) from None
        return x509.DNSName(host.lower())


def new_authority() -> tuple[bytes, bytes]:
    """The certificate and its private key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    return _pems(_builder(key, key, _AUTHORITY, _AUTHORITY_DAYS).sign(key, SHA256()), key)


def new_server(authority_key: bytes, hosts: Sequence[x509.GeneralName]) -> tuple[bytes, bytes]:
    signer = serialization.load_pem_private_key(authority_key, None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _builder(key, signer, _SERVER, _SERVER_DAYS)
    builder = builder.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    return _pems(builder.sign(signer, SHA256()), key)


def only_certificates(pem: bytes) -> bytes:
    """A private key that shares the file must not reach the sites."""
    return b"".join(found.public_bytes(serialization.Encoding.PEM) for found in x509.load_pem_x509_certificates(pem))


def _builder(
    key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, subject: x509.Name, days: int
) -> x509.CertificateBuilder:
    # From yesterday, for sites whose clocks are behind.
    start, signs = datetime.now(UTC) - timedelta(days=1), key is signer
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, key.public_key(), x509.random_serial_number(), start, start + timedelta(days=days)
    )
    return (
        builder.add_extension(x509.BasicConstraints(ca=signs, path_length=0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )


def _pems(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> tuple[bytes, bytes]:
    pem, unencrypted = serialization.Encoding.PEM, serialization.NoEncryption()
    return certificate.public_bytes(pem), key.private_bytes(pem, serialization.PrivateFormat.PKCS8, unencrypted)
