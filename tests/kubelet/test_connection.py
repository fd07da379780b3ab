"""Connections on vk's TLS transport, with a blocking TLS socket at each other end."""

import asyncio
import random
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest

from tests.tunnel.support import PATIENCE, until, write_certificate
from tunnel import sockets
from vk.kubelet.connection import Connection
from vk.kubelet.transport import BATCH, RECORD, start_tls

OUTPUT = random.Random(1).randbytes(90_000)  # More than a batch, and less than a socket holds.


@pytest.fixture
def connect(tmp_path):
    """`await connect()` gives a connection and the socket at its other end."""
    certificate, key = write_certificate(tmp_path)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certificate, key)
    calling = ssl.create_default_context(cafile=certificate)

    async def connect(name="127.0.0.1"):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 200_000)
            far = stack.enter_context(socket.create_connection(listener.getsockname(), PATIENCE))
            near, connection = listener.accept()[0], Connection()
        accepting = asyncio.to_thread(serving.wrap_socket, far, server_side=True)
        opened, peer = await asyncio.gather(
            start_tls(near, calling, connection, name), accepting, return_exceptions=True
        )
        if opened:
            raise opened
        return connection, stack.enter_context(peer)

    with ExitStack() as stack:
        yield connect


async def read_all(sock):
    with sock:
        return await asyncio.to_thread(lambda: b"".join(iter(sock.recv, b"")))


async def flood(sock):
    sock.setblocking(False)
    refusals = 0
    while refusals < 20:
        try:
            sock.send(bytes(RECORD))
            refusals = 0
        except ssl.SSLWantWriteError:
            refusals += 1
        await asyncio.sleep(0.01 if refusals else 0)


async def ended(*connections):
    await until(lambda: all(connection.closed.is_set() for connection in connections))


def say_goodbye(sock):
    sock.setblocking(False)
    with suppress(ssl.SSLWantReadError):
        sock.unwrap()  # As Go does, it waits for no answer.


@pytest.mark.parametrize("ending", [say_goodbye, sockets.reset_on_close])
@pytest.mark.parametrize("late_input", [b"", b"ping"])
async def test_a_peer_that_leaves_while_the_reader_is_slow_loses_nothing(
    connect, ending, late_input
):
    (source, provider), (sink, client) = await connect(), await connect()
    source.pipe_to(sink)
    sink.pause_writing()
    provider.sendall(OUTPUT)
    await until(lambda: not sockets.undelivered(provider))
    ending(provider)
    provider.close()
    for _ in range(2):
        source.write(late_input)
        await asyncio.sleep(0)
    sink.resume_writing()
    assert await read_all(client) == OUTPUT
    await ended(source, sink)


async def test_a_stalled_splice_holds_one_batch_and_notices_a_reset(connect):
    (source, client), (sink, _) = await connect(), await connect()
    source.pipe_to(sink)
    await flood(client)
    assert 0 < len(sink.transport._unsent) <= BATCH + RECORD
    assert source.held() > 0 and not source.transport.has_hung_up()
    sockets.reset_on_close(client)
    client.close()
    await until(source.transport.has_hung_up)
    source.transport.abort()
    sink.transport.abort()
    await ended(source, sink)


async def test_closing_delivers_everything_to_a_peer_that_is_still_sending(connect):
    connection, peer = await connect()
    connection.write(OUTPUT * 100)
    connection.transport.close()
    await asyncio.to_thread(peer.sendall, OUTPUT * 100)
    assert not connection.closed.is_set()
    assert await read_all(peer) == OUTPUT * 100
    await ended(connection)


async def test_a_certificate_for_another_name_is_refused(connect):
    with pytest.raises(ssl.SSLCertVerificationError):
        await connect("provider.example")
