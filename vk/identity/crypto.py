"""All that vk asks of the cryptography package. Call it through `crypto_process.call`."""

import contextlib
import ipaddress
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import NameOID

MAX_COMMON_NAME = 64
_SURNAME, _COMMON_NAME = bytes.fromhex("0603550404"), bytes.fromhex("0603550403")  # OIDs, as DER.
# Self-signed certificates are valid whatever a node's clock says. New keys end the trust.
NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)
NOT_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280's "no expiry".


def describe(pem: bytes) -> tuple[str, datetime, datetime, set[str]]:
    """Return the first certificate's common name, the two ends of its life, and its hosts.

    Raises ValueError unless `pem` holds a certificate and its own key.
    """
    leaf = x509.load_pem_x509_certificates(pem)[0]
    try:
        key = serialization.load_pem_private_key(pem, None)
    except (TypeError, UnsupportedAlgorithm) as error:
        raise ValueError("the key is not usable") from error
    if key.public_key() != leaf.public_key():
        raise ValueError("the key does not match the certificate")
    with warnings.catch_warnings(action="ignore"):  # It warns of a long name; see `_subject`.
        names = leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    hosts = set()
    with contextlib.suppress(x509.ExtensionNotFound):
        alternatives = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName)
        hosts = {str(name.value) for name in alternatives.value}
    user = str(names[0].value) if names else ""
    return user, leaf.not_valid_before_utc, leaf.not_valid_after_utc, hosts


def is_from(pem: bytes, bundle: bytes, only_newest: bool) -> bool:
    """Whether a CA in `bundle`, or else its newest, signed a certificate of the chain in `pem`.

    True for an unreadable bundle, which is no evidence against the certificate.
    """
    chain, authorities = x509.load_pem_x509_certificates(pem), _authorities(bundle)
    if only_newest:
        newest = max((ca.not_valid_before_utc for ca in authorities), default=None)
        authorities = [ca for ca in authorities if ca.not_valid_before_utc == newest]
    return not authorities or any(_signed(each, ca) for ca in authorities for each in chain)


def _authorities(bundle: bytes) -> list[x509.Certificate]:
    """Parse a PEM bundle of CA certificates. Empty if the bundle cannot be read."""
    # The CAs of k3s and RKE2 have serial number 0, which a future cryptography will refuse.
    # If it does, the only effect is that a CA rotation goes unnoticed until the next renewal.
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        return x509.load_pem_x509_certificates(bundle)
    return []


def _signed(certificate: x509.Certificate, ca: x509.Certificate) -> bool:
    """Whether `ca` directly issued the certificate."""
    with contextlib.suppress(ValueError, TypeError, InvalidSignature):
        certificate.verify_directly_issued_by(ca)
        return True
    return False


def self_signed(common_name: str, host: str | None) -> tuple[bytes, bytes]:
    """Generate a certificate and its key, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    builder = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(NOT_BEFORE)
        .not_valid_after(NOT_AFTER)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    )
    if host:
        builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(host)]), False)
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM), private


def new_request(user: str, hosts: Sequence[str]) -> tuple[bytes, bytes]:
    """Generate a key and its signing request, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(_subject(user, key))
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM),
    )


def _subject(user: str, key: ec.EllipticCurvePrivateKey) -> x509.Name:
    """Return the subject O=system:nodes, CN=`user`, even for a name past X.509's length limit."""
    group = x509.NameAttribute(NameOID.ORGANIZATION_NAME, "system:nodes")
    if len(user) <= MAX_COMMON_NAME:
        return x509.Name([group, x509.NameAttribute(NameOID.COMMON_NAME, user)])
    # Kubernetes ignores X.509's limit. cryptography reads such a name but will not build one,
    # so write it as a surname, change the type, and read it back.
    name = x509.Name([group, x509.NameAttribute(NameOID.SURNAME, user)])
    draft = x509.CertificateSigningRequestBuilder().subject_name(name).sign(key, hashes.SHA256())
    der = draft.public_bytes(Encoding.DER).replace(_SURNAME, _COMMON_NAME, 1)
    with warnings.catch_warnings(action="ignore"):
        return x509.load_der_x509_csr(der).subject


def _host(host: str) -> x509.GeneralName:
    """Return the subject alternative name for an IP address or a DNS name."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
