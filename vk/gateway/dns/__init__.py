"""The DNS server that offloaded pods ask. It answers as the consumer's CoreDNS would.

What is named here needs no dnspython, which only the provider's gateway loads, with `server.py`.
"""

from vk.gateway.dns.resolv_conf import ResolvConf, read_resolv_conf
from vk.gateway.dns.zone import MAX_RECORDS, Client, Member, Port, Service, Zone

__all__ = [
    "MAX_RECORDS",
    "Client",
    "Member",
    "Port",
    "ResolvConf",
    "Service",
    "Zone",
    "read_resolv_conf",
]
