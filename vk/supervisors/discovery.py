"""The consumer's servers, as its `kubernetes` Service lists them."""

import asyncio
from collections.abc import Callable, Iterable

from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.dial import join_host
from vk.kube.resources import ENDPOINT_SLICES, Json

NAMESPACE = "default"
NAME = "kubernetes"  # The API servers keep one slice, named like the Service.


def servers_in(endpoint_slice: Json) -> list[str]:
    """Return the URL of each API server that is ready."""
    ports = endpoint_slice.get("ports") or []
    return sorted(
        f"https://{join_host(endpoint['addresses'][0], ports[0]['port'])}"
        for endpoint in (endpoint_slice.get("endpoints") or [] if ports else [])
        if (endpoint.get("conditions") or {}).get("ready") is not False
    )


class Servers:
    """Watches the list of API servers, and lets `api` fail over to any server on it."""

    def __init__(self, api: Api, saved: Iterable[str] = ()) -> None:
        self.urls = api.alternates = list(saved)
        self._api = api
        self._listeners: set[Callable[[], None]] = set()
        self._cache = Cache(api, ENDPOINT_SLICES, NAMESPACE, fields=f"metadata.name={NAME}")
        self._cache.listen(self._changed)

    @property
    def synced(self) -> asyncio.Event:
        """The event that is set once the API servers have been listed."""
        return self._cache.synced

    def listen(self, listener: Callable[[], None]) -> Callable[[], None]:
        """Call `listener` after each change. Returns a function that removes the listener."""
        self._listeners.add(listener)
        return lambda: self._listeners.discard(listener)

    async def run(self) -> None:
        """Watch the EndpointSlice of the `kubernetes` Service until cancelled."""
        await self._cache.run()

    def _changed(self, _old: Json | None, new: Json | None) -> None:
        """Take a new, non-empty list of API servers for failover, and call the listeners."""
        urls = servers_in(new or {})
        # An empty list is ignored: the last server to stop will most likely be the first back.
        if urls and urls != self.urls:
            self.urls = urls
            # Without TLS verification, a token could reach any host that has such an address.
            self._api.alternates = () if self._api.access.insecure else urls
            for listener in list(self._listeners):
                listener()
