"""Noticing that the peer, or the path to it, has gone.

The keepalive of websockets would not do: it takes the Go library's empty pongs for no answer.
"""

import asyncio

from tunnel import sockets
from tunnel.limits import Limits
from tunnel.link import WebSocketLink

# Silence is counted in checks, not by the clock, so a stall of our own is not the peer's fault.
CHECKS_PER_PING = 5
SILENT_PINGS = 3
# Bytes that the peer must acknowledge between two checks for the send queue to count as moving.
# It is more than our pings take, since the kernel of a hung peer still acknowledges those.
MIN_PROGRESS = 512


async def ping_server(link: WebSocketLink, limits: Limits) -> None:
    """Ping until the link shows no sign of life, then end it.

    On a slow link a pong waits behind data, so any byte received counts. A ping waits behind data
    too, so a send queue that moves counts as well, for as long as a server would wait for the ping.
    """
    step = limits.ping_interval / CHECKS_PER_PING
    reads = acknowledged = 0
    silent = 0  # Checks in a row at which nothing had been received.
    stuck = 0  # Checks in a row at which the send queue had not moved either.
    while True:
        for _ in range(CHECKS_PER_PING):
            await asyncio.sleep(step)
            moving = False
            if link.socket is not None:
                before, acknowledged = acknowledged, sockets.acknowledged(link.socket)
                queued = sockets.undelivered(link.socket)
                moving = acknowledged - before >= MIN_PROGRESS and queued > 0
            silent = silent + 1 if link.reads == reads else 0
            stuck = stuck + 1 if silent and not moving else 0
            reads = link.reads
            if stuck >= SILENT_PINGS * CHECKS_PER_PING or silent * step > limits.ping_timeout:
                link.abort(f"the server has not answered for {silent * step:g} s")
                return
        link.ping()


async def expect_pings(link: WebSocketLink, limits: Limits) -> None:
    """End the link once neither a ping nor a pong has come for too long."""
    checks = 60  # With the default timeout, one a second.
    heard = silent = 0
    while silent < checks:
        await asyncio.sleep(limits.ping_timeout / checks)
        before, heard = heard, link.pings_received + link.pongs_received
        silent = silent + 1 if heard == before else 0
    link.abort(f"the client has not pinged for {limits.ping_timeout:g} s")
