"""A certificate with its key, when to replace it, and how to make one."""

import functools
import random
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime

from vk.identity import crypto_process
from vk.peering.names import node_user

# The renewal asks the same few questions every 20 s, and must not start a process for each.
_remembered = functools.lru_cache(maxsize=16)(crypto_process.call)


class Certificate:
    """A certificate chain and its key. One PEM text holds both, so they are replaced together."""

    def __init__(self, pem: bytes) -> None:
        """Raises ValueError unless `pem` holds a certificate and its own key."""
        self.pem = pem
        described: tuple[str, datetime, datetime, set[str]] = _remembered("describe", pem)
        self.user, self.issued, self.expires, self.hosts = described
        # The random share keeps replicas, and nodes enrolled together, from renewing at once.
        self.renew_at = self.issued + (self.expires - self.issued) * random.uniform(0.65, 0.75)

    @property
    def expired(self) -> bool:
        return datetime.now(UTC) >= self.expires

    @property
    def due(self) -> bool:
        """Whether the time to renew the certificate has come."""
        return datetime.now(UTC) >= self.renew_at

    def is_from(self, bundle: bytes) -> bool:
        """Whether a CA in `bundle` signed this certificate."""
        return bool(_remembered("is_from", self.pem, bundle, False))

    def is_from_newest(self, bundle: bytes) -> bool:
        """Whether the newest CA in `bundle` signed this certificate. False after a CA rotation."""
        return bool(_remembered("is_from", self.pem, bundle, True))


def check_bundle(bundle: bytes) -> bytes:
    """Return `bundle` if it holds certificates, and raise ValueError if not."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=bundle.decode())
    except (ssl.SSLError, TypeError) as error:
        raise ValueError("not a bundle of certificates") from error
    return bundle


def new_request(node: str, hosts: Sequence[str] = ()) -> tuple[bytes, bytes]:
    """Generate a key and its signing request, both as PEM."""
    key, request = crypto_process.call("new_request", node_user(node), list(hosts))
    return key, request


def self_signed(common_name: str, host: str | None = None) -> tuple[bytes, bytes]:
    """Generate a certificate and its key as PEM, for peers that are given the certificate."""
    certificate, key = crypto_process.call("self_signed", common_name, host)
    return certificate, key
