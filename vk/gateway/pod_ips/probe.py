"""Follows a connection to a pod IP for `vk doctor`: through a router, and across the link.

It leads to the other gateway itself, so that it needs none of the user's pods.
"""

import asyncio

from vk.errors import listed
from vk.gateway.pod_ips.base import PROBE_ADDRESS, PROBE_PORT, PodIps
from vk.kube.errors import explain
from vk.peering import ranges
from vk.peering.report import ProbeStep
from vk.runtime import sockets

GREETING = b"vk"
TIMEOUT = 3.0


class Greeter:
    """The server that answers the other gateway's probe."""

    def __init__(self) -> None:
        self._sock = sockets.listen("TCP", 0, sockets.LOOPBACK)
        sockets.finish_on_close(self._sock)
        self.address: sockets.Address = self._sock.getsockname()

    async def run(self) -> None:
        async with await asyncio.start_server(self._greet, sock=self._sock) as server:
            await server.serve_forever()

    def _greet(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(GREETING)
        writer.close()


async def pod_ip_steps(pod_ips: PodIps) -> list[ProbeStep]:
    """Check a connection through the router on this replica's node, and the other routers."""
    side = pod_ips.parts.settings.side
    missing = pod_ips.missing_routers()
    if missing:
        detail = f"no gateway in the {side} hears from the router of {listed(missing)}"
    else:
        detail = f"each router in the {side} has a gateway"
    return [ProbeStep("routers", not missing, detail), await _connection(pod_ips)]


async def _connection(pod_ips: PodIps) -> ProbeStep:
    side = pod_ips.parts.settings.side
    other = "provider" if side == "consumer" else "consumer"
    hop = "to-pod-ip" if side == "consumer" else "from-pod-ip"
    if side == "provider" and not pod_ips.far_blocks:
        return ProbeStep(hop, None, "the provider allows --pod-ips, which is not in use")
    if not pod_ips.blocks:
        missing = listed(pod_ips.missing_routers() or ["each node"])
        cause = pod_ips.problem or f"its gateway waits for the router of {missing}"
        return ProbeStep(hop, False, f"the {other}'s pods have no IPs in the {side}: {cause}")
    # In the provider, only offloaded pods are led from the block that they see to the spare one.
    block = pod_ips.blocks[0]
    address = ranges.moved(PROBE_ADDRESS, block.seen if side == "consumer" else block.spare)
    try:
        await _greeting(address)
    except (OSError, EOFError) as error:
        cause = explain(error) if isinstance(error, OSError) else "it was closed"
        return ProbeStep(hop, False, f"the {side}'s gateway cannot reach {address}: {cause}")
    seen = "; ".join(map(ranges.describe, pod_ips.blocks))
    return ProbeStep(hop, True, f"the {side} reaches the {other}'s {seen}")


async def _greeting(address: str) -> None:
    async with asyncio.timeout(TIMEOUT):
        reader, writer = await asyncio.open_connection(address, PROBE_PORT)
        try:
            await reader.readexactly(len(GREETING))
        finally:
            writer.close()
