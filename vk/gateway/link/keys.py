"""Each side's certificate, which the other side pins."""

import hashlib
import secrets
import ssl
from dataclasses import dataclass, field
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from vk.errors import VkError
from vk.kube import tls

# Valid whatever a node's clock says. Trust ends when the keys are replaced.
NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)
NOT_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280's "no expiry".


@dataclass(frozen=True)
class Keys:
    """What one side holds, in PEM."""

    certificate: bytes
    key: bytes = field(repr=False)
    peer_certificate: bytes


def generate_keys() -> tuple[Keys, Keys]:
    """Keys for the two sides. Either may dial."""
    (first, first_key), (second, second_key) = _self_signed(), _self_signed()
    return Keys(first, first_key, second), Keys(second, second_key, first)


def _self_signed() -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    common_name = f"vk-gateway-{secrets.token_hex(8)}"
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(NOT_BEFORE)
        .not_valid_after(NOT_AFTER)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return certificate.public_bytes(Encoding.PEM), private


class Trust:
    """Keys made ready for handshakes. Raises VkError."""

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        pem = keys.certificate + b"\n" + keys.key
        try:
            self.pinned = _der(keys.peer_certificate)
            both = sorted([_der(keys.certificate), self.pinned])
            self.client = tls.client_context(keys.peer_certificate, pem)
            self.server = tls.server_context(pem, keys.peer_certificate)
        except (ValueError, ssl.SSLError):
            raise VkError(
                "the link's certificates or key are not usable PEM, or the key does not match "
                "its certificate. Run vk peer again to replace them."
            ) from None
        for context in (self.client, self.server):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        # A dial names the pair of certificates, so a stranger is turned away before it costs a
        # handshake or sees either one. This crosses in the clear and proves nothing: TLS does.
        self.pair_id = hashlib.sha256(b"".join(both)).hexdigest().encode()


def _der(pem: bytes) -> bytes:
    return x509.load_pem_x509_certificate(pem).public_bytes(Encoding.DER)
