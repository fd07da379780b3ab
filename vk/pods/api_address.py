"""Where offloaded pods reach the consumer's API server."""

import ipaddress
import logging
import time
from urllib.parse import urlsplit

from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import SERVICES, Resource
from vk.logs import Trouble
from vk.pods.options import HTTPS_PORT, host_and_port

log = logging.getLogger(__name__)

REFRESH = 30.0  # Servers come and go.

_ENDPOINTS = Resource("v1", "Endpoints", "endpoints")  # Any node may read these, unlike slices.
_SERVICE = ("default", "kubernetes")


class ApiAddress:
    """The flag, or else vk's own address for the consumer if it can mean the same to a pod."""

    def __init__(self, consumer: Api, flag: str | None) -> None:
        self._consumer = consumer
        self._flag = host_and_port(flag) if flag else None
        self._found: tuple[float, tuple[str, int]] | None = None
        self._trouble = Trouble(log)

    async def get(self) -> tuple[str, int]:
        if self._flag:
            return self._flag
        if not self._found or self._found[0] < time.monotonic():
            self._found = time.monotonic() + REFRESH, await self._choose()
        return self._found[1]

    async def _choose(self) -> tuple[str, int]:
        access = self._consumer.access
        url = urlsplit(access.server)
        own = url.hostname or "", url.port or HTTPS_PORT
        try:
            service = await self._consumer.find(SERVICES.at(*_SERVICE)) or {}
            internal = own[0] in service.get("spec", {}).get("clusterIPs", [])
            # Pods have no way to check the certificate against another name.
            renamed = access.tls_name not in (None, own[0])
            if not (internal or renamed or is_local(own[0])):
                return own
            endpoints = await self._consumer.find(_ENDPOINTS.at(*_SERVICE)) or {}
        except ApiError as error:
            if error.status != 403:
                raise
            endpoints = {}
        advertised = [
            (address["ip"], subset["ports"][0]["port"])
            for subset in endpoints.get("subsets") or []
            for address in subset.get("addresses") or []
        ]
        if not advertised:
            self._trouble.report(
                f"offloaded pods may not reach the consumer's API at {access.server}. "
                "Give an address that they can with --pod-api-server."
            )
        return advertised[0] if advertised else own


def is_local(host: str) -> bool:
    """Whether the host means something else inside the provider."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.split(".")[:2] in (
            ["kubernetes"],
            ["kubernetes", "default"],
        )
    return address.is_loopback or address.is_unspecified
