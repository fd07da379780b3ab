"""How a private provider's agent joins vk, and what the two tell each other afterwards.

vk makes an `Offer`, which is carried to the provider as the Secret vk-NAME-join. The agent dials
with the offer's one-time key, sends the certificate of a key of its own, and gets a `Welcome`.
Every later link uses that lasting key. Over those links the agent asks for a fresh `Ticket`, and vk
for a `Grant`. Offers are stored, and the two sides upgrade at different times, so fields may be
added with a default, but never renamed.
"""

import time
from datetime import UTC, datetime
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from vk.errors import VkError
from vk.inputs.files import read_text
from vk.kube import tokens
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.dial import check_url
from vk.kube.errors import ApiError
from vk.kube.in_cluster import MAX_PEM, SERVICE_ACCOUNT
from vk.kube.resources import SECRETS, SERVICES, Json, timestamp
from vk.link.keys import Keys
from vk.link.routes import ThroughApi, has_ip_address
from vk.link.wire import Wire
from vk.peering import join

PORT = 443  # A private GKE cluster lets its API server reach only this and the kubelet's port.
EXCHANGE_TIMEOUT = 20.0  # vk makes five requests to its API server before it answers.
MAX_LINE = 1 << 20  # A long bundle of CAs has 250 kB.
LATEST_EXPIRY = 2**37  # In seconds since 1970. Much later, a time can no longer be written.
TARGET = "provider/api"  # The name of the link's only destination.

# The other cluster writes these, and they go into paths, selectors and headers.
Label = Annotated[str, Meta(pattern=r"\A[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?\Z")]
Host = Annotated[str, Meta(pattern=r"\A(?!.*\.\.)[A-Za-z0-9:][-A-Za-z0-9:.]{0,252}\Z")]
Token = Annotated[str, Meta(pattern=r"\A[!-~]{1,16384}\Z")]


class Ticket(Struct, frozen=True, rename="camel"):
    """The consumer's CA, and a token that lets the agent reach vk's link port and nothing else."""

    ca: str
    token: Token

    def __post_init__(self) -> None:
        if not 0 < self.claims.expires < LATEST_EXPIRY:
            raise ValueError("its token does not expire")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} until {self.expires}>"  # The token must not reach a log.

    @property
    def claims(self) -> tokens.Claims:
        if not (claims := tokens.claims(self.token)):
            raise ValueError("its token is not a ServiceAccount's")
        return claims

    @property
    def expires(self) -> str:
        """When the token expires, as an RFC 3339 timestamp."""
        return timestamp(datetime.fromtimestamp(self.claims.expires, UTC))

    @property
    def expired(self) -> bool:
        return time.time() > self.claims.expires


class Offer(Ticket, frozen=True, rename="camel"):
    """All that the agent needs to dial vk. Once accepted, it is kept with the lasting key."""

    server: str
    namespace: Label  # That of the consumer's release.
    name: Label  # The consumer's name for the peering.
    certificate: str
    key: str
    peer_certificate: str  # vk's. Each offer has a new one, so it also identifies the offer.
    tls_name: Host  # Verified in place of an IP address. See `tls_name_for`.

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            check_url(self.server, "its server")
        except VkError as error:
            raise ValueError(str(error)) from None

    @property
    def keys(self) -> Keys:
        """The agent's TLS certificate and key for the link, and vk's certificate."""
        return Keys(self.certificate.encode(), self.key.encode(), self.peer_certificate.encode())

    def route(self, server: str | None = None) -> ThroughApi:
        """Return the route to vk. `server` replaces the offer's address."""
        server = check_url(server or self.server, "the consumer's server")
        name = self.tls_name if has_ip_address(server) else None
        access = ClusterAccess("consumer", server, Credential(self.token), self.ca.encode(), name)
        return ThroughApi(access, SERVICES.at(self.namespace, f"vk-{self.name}:link", "proxy/"))


class Hello(Struct, frozen=True):
    """The agent's request to accept an offer."""

    certificate: str  # Of the agent's lasting key.


class Welcome(Struct, frozen=True, rename="camel"):
    """vk's answer to a `Hello`."""

    consumer_id: Label
    ticket: Ticket | None = None  # None if another agent has used the offer.


class Grant(Struct, frozen=True, rename="camel"):
    """What vk needs to use the provider's API server through the link."""

    name: Label  # These three are as in `Remote`.
    id: Label
    namespace: Label
    ca: str
    tls_name: Host
    token: Token
    namespaces: dict[Label, Label] | None = None  # Those of a guest's terms.

    def __post_init__(self) -> None:
        if self.namespaces and len(set(self.namespaces.values())) < len(self.namespaces):
            raise ValueError("it maps two namespaces to one")

    def __repr__(self) -> str:
        return f"<Grant for {self.name}>"


Message = TypeVar("Message", bound=Struct)


def offer_name(name: str) -> str:
    """Return the name of the Secret in which each side keeps its key while a join is under way."""
    return f"vk-{name}-offer"


def decode(data: bytes, kind: type[Message]) -> Message:
    """Parse a message from the other cluster. Raises VkError if it is malformed."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        raise VkError(f"the other cluster sent a malformed {kind.__name__}: {error}") from None


async def send(wire: Wire, message: Struct) -> None:
    await wire.write(msgspec.json.encode(message) + b"\n")


async def receive(wire: Wire, kind: type[Message]) -> Message:
    """Read one message. Raises OSError or VkError. The caller sets the deadline."""
    line = bytearray()
    while not line.endswith(b"\n") and len(line) < MAX_LINE:
        line += await wire.read()
    return decode(bytes(line), kind)


def to_data(message: Struct) -> Json:
    """Return the `data` of a Secret that has a key for each field."""
    return join.encode(msgspec.to_builtins(message))


def from_secret(secret: Json | None, kind: type[Message]) -> Message | None:
    """Parse the message in a Secret. Returns None if the Secret is absent, or holds another."""
    if not secret:
        return None
    try:
        return msgspec.convert({key: join.text_of(secret, key) for key in secret["data"]}, kind)
    except (KeyError, ValueError):
        return None


def own_ca() -> str:
    """Return the CA of this pod's cluster as it is now. The kubelet keeps the file current."""
    return read_text(SERVICE_ACCOUNT / "ca.crt", "service account's CA", MAX_PEM)


async def create_once(api: Api, secret: Json) -> Json:
    """Create an immutable Secret unless it exists, and return the one that is stored.

    Of two replicas that race, one wins. Unlike a POST, this needs rights on one name only.
    """
    try:
        return await api.apply(SECRETS.of(secret), secret | {"immutable": True})
    except ApiError as error:
        if error.status not in (409, 422):
            raise
    return await api.get(SECRETS.of(secret))
