"""Our client against a server that the test drives message by message."""

import asyncio
import socket
import sys
from dataclasses import replace

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from tests.tunnel.promises import fill, together
from tests.tunnel.support import DEFAULTS, SMALL, Sockets, puppet_server, receive, send, until
from tunnel import message
from tunnel.channel import CHUNK
from tunnel.limits import MIB
from tunnel.link import READS_PER_CHECK
from tunnel.message import Type

pytestmark = pytest.mark.usefixtures("leaves_nothing")


async def assert_session_works(server, conn_id=99):
    local = await server.open(conn_id)
    await server.send(conn_id, Type.DATA, b"hello")
    assert await receive(local, 5) == b"hello"


async def make_client_pause(server):
    local = await server.open(2)
    await server.send(2, Type.DATA, bytes(MIB))
    assert await server.next() == (2, Type.PAUSE, b"")
    return local


class SlowDialer(Sockets):
    def __init__(self):
        super().__init__()
        self.proceed = asyncio.Event()
        self.waiting = 0

    async def dial(self, network, address):
        self.waiting += 1
        try:
            await self.proceed.wait()
        finally:
            self.waiting -= 1
        return await super().dial(network, address)


async def test_data_and_a_close_that_arrive_while_dialling_are_delivered():
    with SlowDialer() as dialer:
        async with puppet_server(dial=dialer.dial) as server:
            await server.send(2, Type.CONNECT, b"tcp/a:1")
            await server.send(2, Type.DATA, b"early")
            await server.send(2, Type.ERROR, b"EOF")
            await server.settle()
            dialer.proceed.set()
            assert await receive(await dialer.dialed()) == b"early"


async def test_a_dial_that_the_server_gives_up_on_is_cancelled():
    dialer = SlowDialer()
    async with puppet_server(dial=dialer.dial) as server:
        await server.send(2, Type.CONNECT, b"tcp/a:1")
        await until(lambda: dialer.waiting)
        await server.send(2, Type.ERROR, b"EOF")
        await until(lambda: not dialer.waiting)
        assert server.session.connections == 0


async def test_a_socket_that_a_cancelled_dial_still_returns_is_closed():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)

    async def stubborn(network, address):
        with pytest.raises(asyncio.CancelledError):
            await asyncio.Event().wait()
        return theirs

    async with puppet_server(dial=stubborn) as server:
        await server.send(2, Type.CONNECT, b"tcp/a:1")
        await server.settle()
        await server.send(2, Type.ERROR, b"EOF")
        with ours:
            assert await receive(ours) == b""


async def test_a_dial_that_hangs_gets_an_error():
    async with puppet_server(replace(DEFAULTS, dial_timeout=0.01), SlowDialer().dial) as server:
        await server.send(2, Type.CONNECT, b"tcp/a:1")
        assert await server.next() == (2, Type.ERROR, b"dial tcp a:1: timed out")


async def test_a_dialer_that_crashes_costs_only_its_stream(caplog):
    async def broken(network, address):
        raise KeyError("a bug")

    async with puppet_server(dial=broken) as server:
        for conn_id in (2, 3):
            await server.send(conn_id, Type.CONNECT, b"tcp/a:1")
            assert await server.next() == (conn_id, Type.ERROR, b"the dialer failed")
    assert "a bug" in caplog.text


@pytest.mark.parametrize(
    ("type", "payload", "answer"),
    [
        (Type.CONNECT, b"tcp/forbidden", b"that address is not allowed"),
        (Type.CONNECT, b"tcp/" + b"a" * 263, b"address limit of 266 bytes exceeded"),
        (Type.DATA, b"stray", b"connection not found 2"),
    ],
    ids=["refused", "long_address", "unknown_stream"],
)
async def test_a_refusal_is_an_error_and_leaves_the_session_up(type, payload, answer):
    async with puppet_server() as server:
        await server.send(2, type, payload)
        assert await server.next() == (2, Type.ERROR, answer)
        await assert_session_works(server)


async def test_a_stream_past_the_limit_is_refused_and_the_others_carry_on():
    async with puppet_server(replace(DEFAULTS, streams=1)) as server:
        local = await server.open(2)
        await server.send(3, Type.CONNECT, b"tcp/a:1")
        assert await server.next() == (3, Type.ERROR, b"limit of 1 streams in one tunnel reached")
        await send(local, b"fine")
        assert await server.next() == (2, Type.DATA, b"fine")


async def test_messages_that_go_ignores_are_ignored():
    async with puppet_server() as server:
        for type in (Type.ERROR, Type.PAUSE, Type.RESUME, Type.ADD_CLIENT, Type.REMOVE_CLIENT, 77):
            await server.send(5, type, b"node/1")
        await assert_session_works(server)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ("text", "text, not binary"),
        (b"\x02\x04", "cut short"),
        (message.encode(1, 3, Type.CONNECT, b"no slash"), "network/address"),
        (message.encode(1, 2, Type.CONNECT, b"tcp/a:1"), "in use"),
        (message.encode(1, 0, Type.SYNC_CONNECTIONS, b"odd"), "multiple of 8"),
        (message.encode(1, 0, Type.ADD_CLIENT, b"nameless"), "key/number"),
        (bytes(1001), "limit of 1000 bytes"),
        ([bytes(600), bytes(600)], "limit of 1000 bytes"),
    ],
    ids=["text", "header", "connect", "reused_id", "sync", "client", "size", "fragments"],
)
async def test_a_malformed_message_ends_the_session_and_says_why(data, complaint, caplog):
    async with puppet_server(replace(DEFAULTS, message_size=1000)) as server:
        local = await server.open(2)
        with pytest.raises(ConnectionClosed, match=complaint):
            await server.websocket.send(data)
            await server.next()
        assert complaint in await server.session.wait_closed()
        assert await receive(local) == b""
    (line,) = [record.getMessage() for record in caplog.records if record.name == "tunnel.session"]
    assert "127.0.0.1" in line and complaint in line


async def test_a_peer_that_ignores_pause_loses_only_that_stream():
    async with puppet_server(SMALL) as server:
        await make_client_pause(server)
        for _ in range(4):
            await server.send(2, Type.DATA, bytes(MIB))
        error = await server.skip_to(Type.ERROR)
        assert error == (2, Type.ERROR, b"stream buffer limit of 4194304 bytes exceeded")
        assert server.session.connections == 0
        await assert_session_works(server)


async def test_pause_is_said_again_when_data_keeps_coming():
    async with puppet_server(SMALL) as server:
        await make_client_pause(server)
        await server.send(2, Type.DATA, b"more")
        assert await server.next() == (2, Type.PAUSE, b"")


async def test_our_resume_ends_the_peers_pause_as_it_does_in_go():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        await server.send(2, Type.PAUSE)
        await server.settle()
        await send(local, b"output")
        await receive(local, MIB)
        assert await server.next() == (2, Type.RESUME, b"")
        assert await server.next() == (2, Type.DATA, b"output")


async def test_a_pause_that_crossed_our_resume_is_not_waited_on():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        server.websocket.transport.pause_reading()
        await receive(local, MIB)
        await server.send(2, Type.PAUSE)
        server.websocket.transport.resume_reading()
        await server.settle()
        await send(local, b"output")
        assert await server.skip_to(Type.DATA) == (2, Type.DATA, b"output")


async def test_output_flows_while_input_is_left_unread():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        await send(local, b"output")
        assert await server.next() == (2, Type.DATA, b"output")


async def test_our_pause_is_lifted_for_a_message_so_that_go_can_pause_us():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        await send(local, bytes(MIB))
        await server.skip_to(Type.RESUME)
        assert [(await server.next())[1] for _ in "ab"] == [Type.DATA, Type.PAUSE]


async def test_our_pause_is_not_lifted_until_the_peer_has_had_time_to_pause_us():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        transport = server.websocket.transport
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * MIB)
        transport.pause_reading()  # A peer that is short of CPU, so its Pause comes late.
        written = await fill(local)
        await server.send(2, Type.PAUSE)
        transport.resume_reading()
        await server.settle()
        await server.send(3, Type.DATA, b"marker")
        arrived = 0
        while (found := await server.next())[0] == 2:
            assert found[1] == Type.DATA
            arrived += len(found[2])
        assert arrived < SMALL.stream_buffer // 16 + CHUNK < written
        await server.send(2, Type.RESUME)
        while arrived < written:
            arrived += len((await server.skip_to(Type.DATA))[2])


async def test_a_pause_leaves_before_all_that_waits_has_been_read():
    async with puppet_server(SMALL) as server:
        await server.open(2)
        link = server.session.link
        flood = message.encode(1, 2, Type.DATA, bytes(MIB))
        link.data_received(Frame(Opcode.BINARY, flood).serialize(mask=False))
        assert not link.transport.is_reading()
        assert await server.next() == (2, Type.PAUSE, b"")
        await assert_session_works(server)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's buffer is capped")
@pytest.mark.parametrize(("grown", "left"), [(400 << 10, 256 << 10), (200 << 10, 200 << 10)])
async def test_the_kernel_may_hold_no_more_than_a_quarter_of_a_streams_buffer(grown, left):
    async with puppet_server(replace(SMALL, stream_buffer=MIB)) as server:
        sock = server.session.link.socket
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, grown // 2)
        for _ in range(READS_PER_CHECK):
            await server.settle()
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) == left


async def test_a_paused_stream_sends_nothing_until_resumed():
    async with puppet_server() as server:
        local = await server.open(2)
        await server.send(2, Type.PAUSE)
        await server.settle()
        assert await fill(local) < MIB
        await server.send(3, Type.DATA, b"marker")
        assert (await server.next())[0] == 3
        await server.send(2, Type.RESUME)
        assert (await server.skip_to(Type.DATA))[0] == 2


async def test_a_resume_is_answered_with_one_since_gos_writer_sleeps_through_its_own():
    async with puppet_server() as server:
        await server.open(2)
        for type in (Type.PAUSE, Type.RESUME, Type.RESUME):
            await server.send(2, type)
        await server.send(3, Type.DATA, b"marker")
        assert [(await server.next())[:2] for _ in "ab"] == [(2, Type.RESUME), (3, Type.ERROR)]


async def test_a_closed_stream_whose_reader_never_drains_is_let_go():
    async with puppet_server(replace(SMALL, drain_timeout=0.2)) as server:
        await make_client_pause(server)
        await server.send(2, Type.ERROR, b"EOF")
        await until(lambda: server.session.connections == 0)
        await assert_session_works(server)


async def test_a_closed_stream_drains_into_a_reader_that_must_write_first():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        await server.send(2, Type.ERROR, b"EOF")
        await send(local, bytes(8 * MIB))
        assert await receive(local) == bytes(MIB)


async def test_bytes_received_before_the_session_ended_are_delivered():
    async with puppet_server(SMALL) as server:
        local = await make_client_pause(server)
        await server.websocket.close()
        assert "the peer closed the session: 1000" in await server.session.wait_closed()
        assert await receive(local) == bytes(MIB)


async def test_sync_lists_open_streams_and_spares_those_still_on_their_way():
    async with puppet_server(replace(DEFAULTS, sync_interval=0.02)) as server:
        await server.open(2)
        await server.open(3)
        await server.send(2, Type.ERROR, b"EOF")
        async with asyncio.timeout(30):
            while 2 in (ids := message.decode_ids((await server.next())[2])):
                pass
        assert ids[:3] == [3, 4, 5]


async def test_close_says_goodbye():
    async with puppet_server() as server:
        await together(server.session.close(), server.session.close())
        await server.websocket.wait_closed()
        assert server.websocket.close_code == 1000


async def test_close_does_not_wait_for_ever_on_a_deaf_peer_or_reader():
    async with puppet_server(replace(SMALL, close_timeout=0.05)) as server:
        await make_client_pause(server)
        server.websocket.transport.pause_reading()
        await asyncio.wait_for(server.session.close(), 30)
        assert server.session.connections == 0
