"""The pool of HTTP connections to a cluster, direct or through a proxy."""

from typing import Any

import aiohttp
import aiohttp_socks

from vk.kube import dial


class LastUsedFirst(aiohttp.TCPConnector):
    """Reuses the connection that was used last, so that the spare ones of a burst expire.

    aiohttp takes them in turn, and then a few requests a second keep dozens open.
    """

    def _release(self, key: Any, protocol: Any, *, should_close: bool = False) -> None:
        super()._release(key, protocol, should_close=should_close)
        if (idle := self._conns.get(key)) and idle[-1][0] is protocol:
            idle.rotate()


def new_pool(proxy: str | None) -> aiohttp.TCPConnector:
    """Create a pool whose connections go through the proxy with this URL, or else directly."""
    # Connections are not limited, so that a Lease renewal never queues: each caller bounds its own
    # requests. The DNS cache is off because closing the session would cancel every task that waits
    # for a shared lookup.
    options: dict[str, Any] = {"limit": 0, "use_dns_cache": False}
    if proxy:
        return aiohttp_socks.ProxyConnector.from_url(proxy, rdns=True, **options)
    return LastUsedFirst(socket_factory=dial.new_socket, **options)
