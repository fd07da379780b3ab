"""What the retry loops count on."""

import asyncio
import math
import random
import time

import pytest

from vk.kube import failover
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import Unreachable


async def test_dropping_connections_during_a_lookup_fails_the_request_and_spares_its_task(
    monkeypatch,
):
    loop, asked, dropped = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    look_up = loop.getaddrinfo

    async def slowly(*arguments, **keywords):
        asked.set()
        await dropped.wait()
        return await look_up(*arguments, **keywords)

    monkeypatch.setattr(loop, "getaddrinfo", slowly)
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
    url = f"https://localhost:{server.sockets[0].getsockname()[1]}"
    async with server:
        async with Api(ClusterAccess("consumer", url, Credential())) as api:
            request = asyncio.create_task(api.get("/version"))
            await asked.wait()
        dropped.set()
        with pytest.raises(Unreachable):
            await request


@pytest.mark.parametrize(
    ("current", "other", "just_moved", "chosen"),
    [
        ((0, True), (0, True), False, "current"),
        ((0, False), (0, True), False, "other"),
        ((0, False), (0, True), True, "other"),
        ((0, False), (0, False), False, "current"),
        ((60, True), (0, True), False, "other"),
        ((0.5, True), (0.4, True), False, "current"),
        ((0.2, True), (0, True), True, "current"),
    ],
)
async def test_a_server_is_left_only_for_a_much_better_one(
    monkeypatch, current, other, just_moved, chosen
):
    async def probe(server):
        seconds, ready = {"current": current, "other": other}[server]
        await asyncio.sleep(seconds)
        return server if ready else None

    monkeypatch.setattr(failover, "HEAD_START", 0.01)
    moved_at = time.monotonic() if just_moved else -math.inf
    assert await failover.choose("current", ["other"], probe, moved_at) == chosen


def test_retries_back_off_to_a_ceiling_with_jitter():
    random.seed(1)
    backoff = Backoff(1.0, 8.0)
    waits = [backoff.next() for _ in range(6)]
    for wait, longest in zip(waits, [1, 2, 4, 8, 8, 8], strict=True):
        assert longest / 2 <= wait <= longest
    assert len(set(waits[3:])) == 3
    backoff.reset()
    assert backoff.next() <= 1
