"""Each side's certificate, which the other side pins."""

import base64
import hashlib
import secrets
import ssl
from dataclasses import dataclass, field

from vk.errors import VkError
from vk.identity.certificate import self_signed
from vk.kube import tls


@dataclass(frozen=True)
class Keys:
    """One side's certificate and key, and the other side's certificate, in PEM."""

    certificate: bytes
    key: bytes = field(repr=False)
    peer_certificate: bytes


def generate_keys() -> tuple[Keys, Keys]:
    """Generate matching keys for the two sides. Either side may dial."""
    (first, first_key), (second, second_key) = generate_key(), generate_key()
    return Keys(first, first_key, second), Keys(second, second_key, first)


def generate_key() -> tuple[bytes, bytes]:
    """Generate one side's certificate and key."""
    return self_signed(f"vk-link-{secrets.token_hex(8)}")


class Trust:
    """The TLS contexts and pinned certificate for `keys`. Raises VkError if they are unusable."""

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
                "its certificate. `vk peer` with --rotate-link-keys replaces them."
            ) from None
        for context in (self.client, self.server):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        # A dial names the pair of certificates, so a stranger is turned away before it costs a
        # handshake or sees either one. This crosses in the clear and proves nothing: TLS does.
        self.pair_id = hashlib.sha256(b"".join(both)).hexdigest().encode()


def _der(pem: bytes) -> bytes:
    """Decode the first certificate in `pem`. Loading it into a context checks it."""
    return base64.b64decode(pem.partition(b"BEGIN CERTIFICATE-----")[2].partition(b"-----")[0])
