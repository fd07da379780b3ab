"""Prepares a stream for a client: checks the limits, and encodes the target and client names."""

from prometheus_client import Counter

from vk.link import Links
from vk.link.messages import MAX_LABEL, Kind, label
from vk.link.relay import refusal
from vk.link.relay.refusal import Refused
from vk.link.relay.shared import Shared
from vk.link.yamux import Session
from vk.runtime.fairness import Tenant, tenant_of

STARTED = Counter(
    "vk_gateway_connections_total",
    "Connections and flows, by whether their client is in this cluster (out) or the other (in).",
    ["protocol", "direction"],
)
OUT = {kind: STARTED.labels(kind.name, "out") for kind in (Kind.TCP, Kind.UDP, Kind.TRIAL)}
IN = {kind: STARTED.labels(kind.name, "in") for kind in (Kind.TCP, Kind.UDP, Kind.TRIAL)}

_SEPARATOR = "\0"


def check_share(shared: Shared, kind: Kind, tenant: Tenant) -> None:
    """Raise Refused if `tenant` has its whole share of connections, or of flows."""
    if kind is Kind.UDP:
        if not shared.flows.has_room(tenant, shared.limits.flows):
            raise Refused(refusal.TOO_MANY_FLOWS)
    elif not shared.connections.has_room(tenant, shared.limits.connections):
        raise Refused(refusal.TOO_MANY_CONNECTIONS)


def prepare(
    links: Links, shared: Shared, kind: Kind, target: str, client: str
) -> tuple[Session, Tenant, bytes]:
    """Return the session for a new stream, the tenant to charge, and the stream's label.

    Raises Refused if the tenant is over its share, there is no link, or a name is invalid.
    """
    check_share(shared, kind, tenant := tenant_of(client, target))
    if (session := links.session()) is None:
        raise Refused(refusal.NO_LINK)
    if not session.may_open(tenant):
        raise Refused(refusal.LINK_BUSY)
    names = f"{target}{_SEPARATOR}{client}".encode()
    if len(names) > MAX_LABEL or names.count(0) != 1:
        raise Refused(refusal.BAD_NAME)
    OUT[kind].inc()
    return session, tenant, label(kind, names)


def read_names(text: bytes) -> tuple[str, str]:
    """Return the target and the client in a label, or raise Refused if it is malformed.

    A later version may add more fields, which are ignored.
    """
    try:
        target, client, *_ = text.decode().split(_SEPARATOR)
    except ValueError:
        raise Refused(refusal.BAD_NAME) from None
    return target, client
