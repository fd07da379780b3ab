"""TLS contexts from PEM held in memory."""

import contextlib
import re
import ssl
from typing import Any

from vk.errors import VkError
from vk.kube.private_file import private_file

_HOST = re.compile(rb"[-\w:][-\w:.]*")


class _ClientContext(ssl.SSLContext):
    """Verifies `name` in place of the URL's host, whichever library or proxy connects.

    This covers the event loop's TLS. A caller of `wrap_socket` must pass the name itself.
    """

    name: str | None = None

    def wrap_bio(  # type: ignore[override]
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, **options: Any
    ) -> ssl.SSLObject:
        """Wrap as SSLContext does, but with `name`, if set, as the server's host name."""
        if self.name:
            options["server_hostname"] = self.name
        return super().wrap_bio(incoming, outgoing, **options)


def check_name(text: str, what: str) -> str:
    """Return `text` if it is valid as a TLS server name, and raise VkError if not."""
    with contextlib.suppress(UnicodeError):
        if _HOST.fullmatch(text.encode("idna")):
            return text
    raise VkError(f"{what} ({text!r}) is not a host name. Give one that the certificate has.")


def client_context(
    ca: bytes | None, pem: bytes | None, name: str | None = None, *, insecure: bool = False
) -> ssl.SSLContext:
    """Build a context that trusts `ca`, or else the system's roots, and presents `pem`.

    Raises ssl.SSLError if either cannot be loaded.
    """
    context = _ClientContext(ssl.PROTOCOL_TLS_CLIENT)
    context.name = name
    context.set_alpn_protocols(["http/1.1"])  # Upgrades do not exist in HTTP/2.
    if insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif ca:
        _trust(context, ca)
    else:
        context.load_default_certs()
    if pem:
        _present(context, pem)
    return context


def server_context(pem: bytes, client_ca: bytes | None) -> ssl.SSLContext:
    """Build a context that presents `pem`, and verifies any client certificate by `client_ca`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    # A resumed session would skip the check of the client's certificate.
    context.num_tickets = 0
    context.options |= ssl.OP_NO_TICKET
    # A Go client picks the cipher that its CPU is good at.
    context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    if client_ca is not None:
        context.verify_mode = ssl.CERT_OPTIONAL  # metrics-server sends a token instead.
        _trust(context, client_ca)
    _present(context, pem)
    return context


def _trust(context: ssl.SSLContext, ca: bytes) -> None:
    """Make the context trust every certificate of the PEM bundle, intermediates too."""
    # As in Go, an intermediate in the bundle is a trust anchor too.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))


def _present(context: ssl.SSLContext, pem: bytes) -> None:
    """Load a PEM certificate and key as the context's own."""
    with private_file(pem) as (path, _):  # The ssl module reads keys from paths only.
        # The empty password makes an encrypted key fail instead of prompting.
        context.load_cert_chain(path, password="")
