"""Reads what the provider's gateway says about its DNS, for the pods that are about to start."""

import asyncio
import time
from typing import NamedTuple

import msgspec

from vk.copies.marks import Held
from vk.copies.view import View
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, SERVICES
from vk.node.agent_health import report_in
from vk.peering.layout import status_name
from vk.peering.network import directory_name, gateway_name
from vk.peering.report import DnsSettings

FRESH = 5.0  # Pods that start within this time share one reading of the gateway's settings.


class Nameserver(NamedTuple):
    address: str
    settings: DnsSettings


class GatewayDns:
    def __init__(self, view: View) -> None:
        self._view = view
        self._last: tuple[float, Nameserver] | None = None  # With the time until which it holds.
        self._lock = asyncio.Lock()

    async def read(self) -> Nameserver | None:
        """Return the address and the settings of the gateway's DNS, or None if there is no gateway.

        Raises Held if there may be one, but vk cannot read its Service or directory yet.
        """
        async with self._lock:
            if not self._last or time.monotonic() > self._last[0]:
                provider, name = self._view.provider, self._view.peering.remote_name
                namespace = self._view.peering.remote_namespace
                try:
                    service = await provider.get(SERVICES.at(namespace, gateway_name(name)))
                    directory = await provider.get(CONFIG_MAPS.at(namespace, directory_name(name)))
                except ApiError as error:
                    if error.status not in (403, 404):
                        raise
                    if await self._has_no_gateway():
                        return None
                    raise Held(
                        "NetworkNotReady",
                        "The gateways have not linked yet, so the pod could resolve no names. "
                        f"`vk doctor {self._view.peering.name}` says why.",
                    ) from None
                settings = msgspec.convert(directory["data"], DnsSettings)
                found = Nameserver(service["spec"]["clusterIP"], settings)
                self._last = time.monotonic() + FRESH, found
            return self._last[1]

    async def _has_no_gateway(self) -> bool:
        """Whether the agent says that its release lacks --network, as after a rollback of one."""
        peering = self._view.peering
        path = CONFIG_MAPS.at(peering.remote_namespace, status_name(peering.remote_name))
        try:
            report = report_in(await self._view.provider.find(path))
        except ApiError as error:
            if error.status != 403:
                raise
            return False
        return report is not None and report.network is False
