"""A certificate with its key, and when to replace it."""

import contextlib
import ipaddress
import random
import ssl
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from vk.peering.names import node_user

MAX_COMMON_NAME = 64
_SURNAME, _COMMON_NAME = bytes.fromhex("0603550404"), bytes.fromhex("0603550403")  # OIDs, as DER.


class Certificate:
    """A certificate chain and its key. One PEM text holds both, so they are replaced together."""

    def __init__(self, pem: bytes) -> None:
        """Raises ValueError unless `pem` holds a certificate and its own key."""
        self.pem = pem
        self._chain = x509.load_pem_x509_certificates(pem)
        leaf = self._chain[0]
        try:
            key = serialization.load_pem_private_key(pem, None)
        except (TypeError, UnsupportedAlgorithm) as error:
            raise ValueError("the key is not usable") from error
        if key.public_key() != leaf.public_key():
            raise ValueError("the key does not match the certificate")
        with warnings.catch_warnings(action="ignore"):  # It warns of a long name; see `_subject`.
            names = leaf.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        self.user = str(names[0].value) if names else ""
        self.issued = leaf.not_valid_before_utc
        self.expires = leaf.not_valid_after_utc
        # The random share keeps replicas, and nodes enrolled together, from renewing at once.
        self.renew_at = self.issued + (self.expires - self.issued) * random.uniform(0.65, 0.75)

    @property
    def expired(self) -> bool:
        return datetime.now(UTC) >= self.expires

    @property
    def due(self) -> bool:
        """Whether the time to renew the certificate has come."""
        return datetime.now(UTC) >= self.renew_at

    @property
    def hosts(self) -> set[str]:
        try:
            names = self._chain[0].extensions.get_extension_for_class(x509.SubjectAlternativeName)
        except x509.ExtensionNotFound:
            return set()
        return {str(name.value) for name in names.value}

    def is_from(self, bundle: bytes) -> bool:
        """Whether a CA in `bundle` signed this certificate."""
        return self._is_from_any(_authorities(bundle))

    def is_from_newest(self, bundle: bytes) -> bool:
        """Whether the newest CA in `bundle` signed this certificate. False after a CA rotation."""
        authorities = _authorities(bundle)
        newest = max((ca.not_valid_before_utc for ca in authorities), default=None)
        return self._is_from_any([ca for ca in authorities if ca.not_valid_before_utc == newest])

    def _is_from_any(self, authorities: list[x509.Certificate]) -> bool:
        """Whether one of these CAs signed a certificate of the chain.

        True for an empty list, since an unreadable bundle is no evidence against the certificate.
        """
        return not authorities or any(
            _signed(each, ca) for ca in authorities for each in self._chain
        )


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


def check_bundle(bundle: bytes) -> bytes:
    """Return `bundle` if it holds certificates, and raise ValueError if not."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=bundle.decode())
    except (ssl.SSLError, TypeError) as error:
        raise ValueError("not a bundle of certificates") from error
    return bundle


def new_request(node: str, hosts: Sequence[str] = ()) -> tuple[bytes, bytes]:
    """Generate a key and its signing request, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(_subject(node_user(node), key))
    if hosts:
        builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), False)
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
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
    der = draft.public_bytes(serialization.Encoding.DER).replace(_SURNAME, _COMMON_NAME, 1)
    with warnings.catch_warnings(action="ignore"):
        return x509.load_der_x509_csr(der).subject


def _host(host: str) -> x509.GeneralName:
    """Return the subject alternative name for an IP address or a DNS name."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
