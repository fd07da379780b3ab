import asyncio
import contextlib
import ssl
from unittest.mock import Mock

import pytest

from tests.tunnel.support import write_certificate
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import Unreachable
from vk.kubelet.connection import Connection
from vk.kubelet.upstream import ProviderResponse, Upstream

CHUNKED, SIZED = (b"transfer-encoding", b"chunked"), (b"content-length", b"6")
CHUNKS = b"6\r\nhello\n\r\n0\r\n\r\n"


async def read(headers, data, error=None):
    connection = Connection()
    connection.connection_made(Mock())
    connection.data_received(data[2:])
    connection.put_back(data[:2])
    connection.connection_lost(error)
    return b"".join([piece async for piece in ProviderResponse(200, headers, connection).body()])


@pytest.mark.parametrize(
    ("headers", "data"),
    [([CHUNKED], CHUNKS), ([SIZED, CHUNKED], CHUNKS), ([SIZED], b"hello\nmore"), ([], b"hello\n")],
)
async def test_a_log_reads_the_same_in_every_framing(headers, data):
    assert await read(headers, data) == b"hello\n"


@pytest.mark.parametrize(
    ("headers", "data", "error"),
    [([CHUNKED], CHUNKS[:-5], None), ([SIZED], b"hello", None), ([], b"hel", ConnectionError())],
)
async def test_a_log_that_breaks_off_is_noticed_in_every_framing(headers, data, error):
    with pytest.raises(ValueError, match="the connection"):
        await read(headers, data, error)


async def copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)


@pytest.fixture
async def fetch(tmp_path):
    """`await fetch(...)` reads a log from a TLS server whose certificate is only for 127.0.0.1."""
    certificate, key = write_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    async def respond(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nhello\n")
        writer.close()

    async def relay(reader, writer):
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT provider.invalid:443 ")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def fetch(proxied, **options):
        url = "https://provider.invalid" if proxied else f"https://localhost:{port}"
        options = {"ca": certificate.read_bytes(), **options}
        if proxied:
            options["proxy_url"] = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        upstream = Upstream(ClusterAccess("provider", url, Credential(), **options))
        async with upstream.request("GET", "/log", [], repeatable=True) as response:
            return b"".join([piece async for piece in response.body()])

    server = await asyncio.start_server(respond, "127.0.0.1", 0, ssl=context)
    proxy = await asyncio.start_server(relay, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    async with server, proxy:
        yield fetch


@pytest.mark.parametrize("proxied", [False, True])
async def test_the_providers_certificate_is_checked_as_its_kubeconfig_says(
    fetch, proxied, tmp_path_factory
):
    other_ca = write_certificate(tmp_path_factory.mktemp("other"))[0].read_bytes()
    assert await fetch(proxied, tls_name="127.0.0.1") == b"hello\n"
    assert await fetch(proxied, ca=other_ca, insecure=True) == b"hello\n"
    for options in ({}, {"tls_name": "another"}, {"tls_name": "127.0.0.1", "ca": other_ca}):
        with pytest.raises(Unreachable, match="its certificate is not trusted"):
            await fetch(proxied, **options)


class KeepingServer:
    """Answers each request with the next of `answers`, and notes which connection it came on."""

    def __init__(self):
        self.answers, self.writers, self.used = [], [], []

    async def serve(self, reader, writer):
        self.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while await reader.readuntil(b"\r\n\r\n"):
                self.used.append(self.writers.index(writer))
                if not (answer := self.answers.pop(0)):
                    return
                writer.write(b"HTTP/1.1 200 OK\r\n" + answer)

    async def log(self, *answers, whole=True, repeatable=True):
        self.answers += answers
        async with self.upstream.request("GET", "/log", [], repeatable=repeatable) as response:
            return b"".join([piece async for piece in response.body()]) if whole else None


@pytest.fixture
async def keeping(tmp_path):
    certificate, key = write_certificate(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    keeping = KeepingServer()
    server = await asyncio.start_server(keeping.serve, "127.0.0.1", 0, ssl=context)
    url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    access = ClusterAccess("provider", url, Credential(), ca=certificate.read_bytes())
    keeping.upstream = Upstream(access)
    yield keeping
    server.close()
    for writer in keeping.writers:
        writer.transport.abort()


IN_CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKS
WITH_LENGTH = b"Content-Length: 6\r\n\r\nhello\n"


@pytest.mark.parametrize(
    ("first", "connections"),
    [
        (IN_CHUNKS, [0, 0]),
        (WITH_LENGTH, [0, 0]),
        (b"Connection: close\r\n" + IN_CHUNKS, [0, 1]),
        (IN_CHUNKS[:-2], [0, 1]),
        (IN_CHUNKS + b"HTTP/1.1 200 OK\r\n", [0, 1]),
        (WITH_LENGTH + b"more", [0, 1]),
    ],
)
async def test_a_connection_is_used_again_only_after_exactly_one_response(
    keeping, first, connections
):
    assert [await keeping.log(first), await keeping.log(IN_CHUNKS)] == [b"hello\n"] * 2
    assert keeping.used == connections


async def test_the_unread_rest_of_a_log_never_reaches_the_next_caller(keeping):
    await keeping.log(WITH_LENGTH.replace(b"hello", b"other"), whole=False)
    assert await keeping.log(WITH_LENGTH) == b"hello\n"
    assert keeping.used == [0, 1]


async def test_a_request_that_meets_a_closing_connection_is_sent_again(keeping):
    await keeping.log(IN_CHUNKS)
    assert await keeping.log(None, IN_CHUNKS) == b"hello\n"
    assert keeping.used == [0, 0, 1]


async def test_a_request_that_may_not_be_repeated_gets_an_unused_connection(keeping):
    await keeping.log(IN_CHUNKS)
    await keeping.log(IN_CHUNKS, repeatable=False)
    assert keeping.used == [0, 1]
