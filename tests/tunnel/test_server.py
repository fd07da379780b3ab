"""Our server must be as strict as Go's."""

import asyncio
from dataclasses import replace

import pytest
from websockets.exceptions import ConnectionClosed

import tunnel
from tests.tunnel.support import DEFAULTS, KEY, listening, puppet_client, receive, until
from tunnel import message
from tunnel.message import Type

pytestmark = pytest.mark.usefixtures("leaves_nothing")


async def test_dialling_an_absent_client_fails_in_gos_words():
    with pytest.raises(tunnel.NoSession, match=r"^failed to find Session for client edge$"):
        await tunnel.Server().dial(KEY, "tcp", "a:1")


async def test_the_oldest_session_gets_every_dial_until_it_ends():
    async with listening() as (server, url), puppet_client(url) as old, puppet_client(url) as new:
        for conn_id in (2, 3):
            old.enter_context(await server.dial(KEY, "tcp", "a:1"))
            assert await old.next() == (conn_id, Type.CONNECT, b"tcp/a:1")
        await old.websocket.close()
        new.enter_context(await server.dial(KEY, "tcp", "b:1"))
        assert await new.next() == (2, Type.CONNECT, b"tcp/b:1")


async def test_pongs_are_empty_whatever_the_ping_carried():
    async with listening() as (_, url), puppet_client(url) as client:
        echo = await client.websocket.ping(b"token")
        await client.send(9, Type.DATA, b"marker")
        await client.next()
        assert not echo.done()
        await client.settle()  # This waits for an empty pong.


async def test_data_does_not_move_the_deadline_but_pings_do():
    async with (
        listening(replace(DEFAULTS, ping_timeout=0.3)) as (server, url),
        puppet_client(url, "pings") as pinger,
        puppet_client(url, "talks") as talker,
    ):
        with pytest.raises(ConnectionClosed):
            async with asyncio.timeout(30):
                while True:
                    await pinger.settle()
                    await talker.send(9, Type.DATA, b"chatter")
                    await talker.next()
        await pinger.settle()
        assert (server.has_session("pings"), server.has_session("talks")) == (True, False)


async def test_sync_closes_the_streams_that_it_leaves_out():
    async with listening() as (server, url), puppet_client(url) as client:
        stale, live = [client.enter_context(await server.dial(KEY, "tcp", "a:1")) for _ in "ab"]
        await client.send(0, Type.SYNC_CONNECTIONS, message.encode_ids([3]))
        await client.send(3, Type.DATA, b"alive")
        assert await receive(stale) == b""
        assert await receive(live, 5) == b"alive"


async def test_a_client_that_sends_connect_loses_its_session_and_no_other(caplog):
    async with (
        listening() as (server, url),
        puppet_client(url, "good") as good,
        puppet_client(url, "bad") as bad,
    ):
        await bad.send(2, Type.CONNECT, b"tcp/a:1")
        await until(lambda: not server.has_session("bad"))
        await good.settle()
        assert server.has_session("good")
    assert "client bad has ended: malformed message: a client may not send Connect" in caplog.text


async def test_a_client_that_provokes_replies_and_reads_none_is_dropped(monkeypatch):
    monkeypatch.setattr("tunnel.link.MAX_WRITE_BUFFER", 100_000)
    async with listening() as (server, url), puppet_client(url) as client:
        client.websocket.transport.pause_reading()
        with pytest.raises(ConnectionClosed):
            async with asyncio.timeout(30):
                while True:
                    for _ in range(100):
                        await client.send(2**62, Type.DATA)
                    await asyncio.sleep(0)
        assert not server.has_session(KEY)
