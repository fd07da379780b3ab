"""Finds a cluster's DNS domain, such as cluster.local, which no API object records."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable

from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.cache import Key
from vk.kube.dial import open_socket, split_url

log = logging.getLogger(__name__)

DEFAULT = "cluster.local"
RETRY = 60.0  # After a failure, so that not every caller waits for the same time-out.
_API_SERVICE = "kubernetes.default.svc."


def domains_in(host_names: Iterable[str]) -> frozenset[str]:
    """Return the DOMAIN of each host name that has the form kubernetes.default.svc.DOMAIN."""
    found = (name.lower() for name in host_names)
    return frozenset(n.removeprefix(_API_SERVICE) for n in found if n.startswith(_API_SERVICE))


class ClusterDomains:
    """The cluster domains that are named in the API server's certificate.

    Some installers list two, and a proxy's certificate has none.
    """

    def __init__(self, api: Api) -> None:
        self.known: frozenset[str] = frozenset()
        self._api = api
        self._next_try: float | None = 0.0  # None once a certificate has been read.
        self._lock = asyncio.Lock()

    async def learn(self) -> None:
        """Read the certificate into `known`, unless that is done. A failure leaves it empty."""
        async with self._lock:
            if self._next_try is None or time.monotonic() < self._next_try:
                return
            try:
                async with asyncio.timeout(PROBE_TIMEOUT):
                    self.known, self._next_try = domains_in(await self._host_names()), None
            except OSError as error:
                log.debug("cannot read the %s's certificate: %r", self._api.role, error)
                self._next_try = time.monotonic() + RETRY

    async def _host_names(self) -> list[str]:
        """Connect to the API server, and return the DNS names in its certificate."""
        access, server = self._api.access, self._api.server
        context, _ = await access.present()
        name = access.tls_name or split_url(server)[0]
        sock = await open_socket(server, access.proxy_url)
        _, writer = await asyncio.open_connection(sock=sock, ssl=context, server_hostname=name)
        certificate = writer.get_extra_info("peercert") or {}
        writer.close()
        return [value for kind, value in certificate.get("subjectAltName", ()) if kind == "DNS"]


def service_named(host: str, domains: Collection[str]) -> Key | None:
    """Return the key of the Service that the full DNS name `host` belongs to, or None."""
    head, _, rest = host.removesuffix(".").rpartition(".svc.")
    match head.split("."):
        case [service, namespace] | [_, service, namespace] if rest in domains:
            return namespace, service
    return None
