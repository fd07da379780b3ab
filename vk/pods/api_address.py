"""Where offloaded pods reach the consumer's API server."""

import asyncio
import dataclasses
import ipaddress
import logging
import time

from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.dial import join_host, split_url
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import SERVICES
from vk.logs import FaultLog
from vk.peering.live import LiveOptions
from vk.peering.option_parsers import host_and_port

log = logging.getLogger(__name__)

FRESH = 2.0  # Pods that start within this time share one check of a server.

Address = tuple[str, int]


class ApiAddress:
    """Chooses the address of the consumer's API server that a new copy is given.

    The first choice is --pod-api-server, or else the address that vk itself uses, if that also
    works from the provider. A pod keeps its address for life, so a server that does not answer is
    passed over for one that does.
    """

    def __init__(self, consumer: Api, live: LiveOptions) -> None:
        self._consumer = consumer
        self._live = live
        self._known_server: Address | None = None  # --pod-api-server, once seen among the servers.
        self._own_is_usable: bool | None = None
        self._found: tuple[float, list[Address], Address] | None = None
        self._lock = asyncio.Lock()
        self._faults = FaultLog(log)

    async def get(self) -> Address:
        """Return the consumer's API address for a new copy: the flag's, or one that answers."""
        consumer = self._consumer
        servers = list(map(split_url, consumer.alternates))
        options = self._live.options
        # With a private provider, `server` is the address at which the provider reaches the API.
        given = options.pod_api_server or (options.dial_from == "provider" and options.server)
        flag = host_and_port(given) if given else None
        if flag in servers:
            self._known_server = flag
        if flag and flag != self._known_server:
            return flag  # It may well answer only from the provider.
        own, in_use = split_url(consumer.access.server), split_url(consumer.server)
        first = flag or (own if await self._is_usable(own) else None)
        candidates = list(dict.fromkeys(filter(None, [first, *servers])))
        if not candidates:
            self._faults.report(
                f"offloaded pods may not reach the consumer's API at {consumer.access.server}. "
                "Give an address that they can with --pod-api-server."
            )
            return own
        if len(candidates) == 1 or candidates[0] == in_use:
            return candidates[0]
        async with self._lock:
            if not self._found or self._found[0] < time.monotonic() or self._found[1] != candidates:
                alive = await asyncio.gather(*map(self._answers, candidates))
                chosen = candidates[alive.index(True)] if any(alive) else candidates[0]
                self._found = time.monotonic() + FRESH, candidates, chosen
            return self._found[2]

    async def _is_usable(self, own: Address) -> bool:
        """Whether pods in the provider can use `own`, the address that vk itself uses."""
        if self._own_is_usable is None:
            try:
                service = await self._consumer.find(SERVICES.at("default", "kubernetes")) or {}
            except ApiError as error:
                if error.status != 403:
                    raise
                service = {}
            internal = own[0] in service.get("spec", {}).get("clusterIPs", [])
            # Pods have no way to check the certificate against another name.
            renamed = self._consumer.access.tls_name not in (None, own[0])
            self._own_is_usable = not (internal or renamed or is_local(own[0]))
        return self._own_is_usable

    async def _answers(self, address: Address) -> bool:
        """Whether the API server at the address answers /readyz with success, when vk asks."""
        access = dataclasses.replace(self._consumer.access, server=f"https://{join_host(*address)}")
        try:
            async with Api(access) as api:
                await api.read("GET", "/readyz", timeout=PROBE_TIMEOUT)
        except KubeError:
            return False
        return True


def is_local(host: str) -> bool:
    """Whether `host` would lead elsewhere in the provider, as `localhost` and `kubernetes` do."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.split(".")[:2] in (
            ["kubernetes"],
            ["kubernetes", "default"],
        )
    return address.is_loopback or address.is_unspecified
