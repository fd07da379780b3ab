import asyncio
import socket
import ssl
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

import tunnel
from tests.tunnel import promises
from tests.tunnel.support import (
    DEFAULTS,
    HEADERS,
    KEY,
    Pair,
    Sockets,
    assert_works,
    authorize,
    listening,
    receive,
    send,
    write_certificate,
)

pytestmark = pytest.mark.usefixtures("leaves_nothing")
HASTY = replace(DEFAULTS, handshake_timeout=0.05)


@pytest.fixture
def contexts(tmp_path):
    certificate, key = write_certificate(tmp_path)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(certificate, key)
    return serving, ssl.create_default_context(cafile=certificate)


@asynccontextmanager
async def answering(answer):
    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        yield f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/"


def plain_connection(url):
    sock = socket.create_connection(("127.0.0.1", int(url.rstrip("/").rpartition(":")[2])))
    sock.setblocking(False)
    return sock


async def test_an_unauthorized_client_gets_401():
    async with listening() as (_, url):
        with pytest.raises(tunnel.HandshakeError, match="HTTP 401: failed authentication"):
            await tunnel.connect(url, Sockets().dial)


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 2\r\n\r\nno",
        b"Transfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n",
        b"\r\nno",
    ],
    ids=["length", "chunked", "until_close"],
)
async def test_a_refusal_carries_its_status_and_body(rest):
    async with answering(b"HTTP/1.1 403 Forbidden\r\n" + rest) as url:
        with pytest.raises(tunnel.HandshakeError) as caught:
            await tunnel.connect(url, Sockets().dial)
    assert (caught.value.status, caught.value.body) == (403, "no")


@pytest.mark.parametrize("answer", [b"", b"SSH-2.0-OpenSSH\r\n"])
async def test_a_server_that_does_not_speak_http_is_an_os_error(answer):
    async with answering(answer) as url:
        with pytest.raises(OSError, match="gave no HTTP answer"):
            await tunnel.connect(url, Sockets().dial)


@pytest.mark.parametrize("scheme", ["ws", "wss"])
async def test_a_silent_server_times_out(scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}/"
        with pytest.raises(TimeoutError, match="did not finish the handshake"):
            await tunnel.connect(url, Sockets().dial, limits=HASTY)


async def test_a_silent_client_is_dropped():
    async with listening(HASTY) as (_, url):
        with plain_connection(url) as sock:
            assert await receive(sock) == b""


@pytest.mark.parametrize(
    ("header", "status"), [(b"Client-Key: a", b"426"), (b"Big: " + b"a" * 9000, b"431")], ids=len
)
async def test_a_request_that_is_no_upgrade_is_answered(header, status):
    async with listening() as (_, url):
        with plain_connection(url) as sock:
            await send(sock, b"GET / HTTP/1.1\r\nHost: a\r\n" + header + b"\r\n\r\n")
            assert (await receive(sock)).startswith(b"HTTP/1.1 " + status)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("https://user:secret@127.0.0.1/", {}),
        ("ws://127.0.0.1/", {"headers": {"Token": "secret\r\nOther: header"}}),
        ("ws://127.0.0.1/", {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}),
    ],
    ids=["scheme", "header", "unused_tls"],
)
async def test_bad_arguments_are_refused_without_showing_secrets(url, options):
    sock = socket.socket()
    with pytest.raises(ValueError) as caught:
        await tunnel.connect(url, Sockets().dial, sock=sock, **options)
    assert "secret" not in str(caught.value)
    assert sock.fileno() == -1


async def test_a_given_socket_is_used_and_the_environments_proxy_is_not(monkeypatch):
    async with listening() as (server, url), answering(b"") as proxy:
        monkeypatch.setenv("http_proxy", proxy.replace("ws", "http"))
        monkeypatch.setenv("no_proxy", "")
        for target, sock in ((url, None), (proxy, plain_connection(url))):
            async with await tunnel.connect(target, Sockets().dial, sock=sock, headers=HEADERS):
                assert server.has_session(KEY)


@pytest.mark.parametrize("delay", [0, 0.001], ids=["quick readers", "slow readers"])
async def test_tls_carries_bulk_and_checks_the_servers_name(contexts, delay):
    serving, trusting = contexts
    with Pair() as ends:
        async with tunnel.Server() as ends.server:
            port = await ends.server.listen("127.0.0.1", 0, authorize, ssl=serving)
            url, options = f"wss://127.0.0.1:{port}/", {"ssl": trusting, "headers": HEADERS}
            with pytest.raises(ssl.SSLCertVerificationError):
                await tunnel.connect(url, ends.dial, server_hostname="other", **options)
            async with await tunnel.connect(url, ends.dial, **options):
                await promises.bulk_both_ways(ends, 16, delay, delay)


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
async def test_another_http_server_can_hand_its_connection_over(contexts, secure):
    serving, trusting = contexts if secure else (None, None)
    arrived = asyncio.Queue()

    class Front(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            self.transport.pause_reading()
            arrived.put_nowait((self.transport, data))

    async def hand_over():
        return await ends.server.accept(KEY, *await arrived.get())

    front = await asyncio.get_running_loop().create_server(Front, "127.0.0.1", 0, ssl=serving)
    url = f"{'wss' if secure else 'ws'}://127.0.0.1:{front.sockets[0].getsockname()[1]}/"
    with Pair() as ends:
        async with front, tunnel.Server() as ends.server:
            connecting = tunnel.connect(url, ends.dial, ssl=trusting)
            client, accepted = await promises.together(connecting, hand_over())
            async with client:
                await assert_works(*await ends.open())
                assert accepted.connections == 1
            assert "the peer closed the session" in await accepted.wait_closed()
