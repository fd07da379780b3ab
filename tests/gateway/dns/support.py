"""A zone with one of everything, and a short way to read answers."""

import dns.message
import dns.rcode
import dns.rrset

from vk.gateway.dns import Client, Member, Port, Service, Zone

PEER = (Port("peer", "TCP", 2380),)
SERVICES = {
    ("shop", "db"): Service(("10.43.0.5",), (Port("sql", "TCP", 5432), Port("stats", "UDP", 9125))),
    ("shop", "dual"): Service(("10.43.0.6", "fd43::6"), (Port("", "TCP", 80),)),
    ("shop", "peers"): Service(
        members=(
            Member("web-0", ("10.42.0.8",), PEER),
            Member("web-1", ("10.43.0.9",), PEER),
            Member("", ("10.42.0.10", "fd42::a"), PEER),
        )
    ),
    ("shop", "empty"): Service(ports=PEER),
    ("shop", "new"): Service(ports=PEER, pending=True),
    ("shop", "alias"): Service(external_name="db.shop.svc.cluster.local"),
    ("shop", "outside"): Service(external_name="www.example.test"),
    ("shop", "loop"): Service(external_name="loop.shop.svc.cluster.local"),
    ("shop", "overlong"): Service(external_name="x" * 64 + ".example.test"),
    ("default", "kubernetes"): Service(("10.43.0.7",), (Port("https", "TCP", 443),)),
}
PLAIN = Client("shop", "api-abc", "", ("10.42.0.20", "fd42::14"))
STATEFUL = Client("shop", "web-2", "peers", ("10.42.0.21",), asks_for_hostname=True)
CLIENTS = {address: client for client in (PLAIN, STATEFUL) for address in client.addresses}
ZONE = Zone("cluster.local", SERVICES, CLIENTS)


def lines(sets):
    """Each record as `NAME TYPE DATA`."""
    return [f"{each.name} {each.rdtype.name} {record}" for each in sets for record in each]


def data(sets):
    return sorted(str(record) for each in sets for record in each)


def reply_to(query, *records, rcode="NOERROR", authority=(), additional=()):
    """A nameserver's reply, with records written as `lines` gives them."""

    def parsed(line):
        name, kind, text = line.split(" ", 2)
        return dns.rrset.from_text(name, 30, "IN", kind, text)

    reply = dns.message.make_response(query)
    reply.set_rcode(dns.rcode.from_text(rcode))
    reply.answer, reply.authority, reply.additional = (
        [parsed(line) for line in section] for section in (records, authority, additional)
    )
    return dns.message.from_wire(reply.to_wire())
