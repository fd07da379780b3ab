"""The DNS server that offloaded pods ask. It answers as the consumer's CoreDNS would."""

from vk.gateway.dns.answer import MAX_RECORDS
from vk.gateway.dns.server import Server
from vk.gateway.dns.upstream import ResolvConf, read_resolv_conf
from vk.gateway.dns.zone import Client, Member, Port, Service, Zone

__all__ = [
    "MAX_RECORDS",
    "Client",
    "Member",
    "Port",
    "ResolvConf",
    "Server",
    "Service",
    "Zone",
    "read_resolv_conf",
]
