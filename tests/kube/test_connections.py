"""Requests to a TLS server on loopback, whose paths each misbehave in one way."""

import asyncio
import contextlib
import dataclasses
import re
import socket
import ssl
import time

import pytest
import uvloop

from tests.tunnel.support import write_certificate
from vk.kube import connections, failover
from vk.kube.api import OPENED, Api
from vk.kube.connections import encode_request
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import ApiError, Unreachable

BURST = 8
LARGE = 40 * connections.READ_AHEAD


class Server:
    def __init__(self):
        self.requests = []  # The method and path of each.
        self.open = set()
        self.frozen = False
        self.changed = asyncio.Condition()
        self.burst = asyncio.Barrier(BURST)

    async def until(self, condition):
        async with asyncio.timeout(60), self.changed:
            await self.changed.wait_for(condition)

    async def serve(self, reader, writer):
        self.open.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = re.search(r"Content-Length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                self.requests.append(tuple(head.split()[:2]))
                await self._announce()
                await self._answer(head.split()[1].partition("?")[0], body, writer)
        self.open.remove(writer)
        await self._announce()

    async def _announce(self):
        async with self.changed:
            self.changed.notify_all()

    async def _answer(self, path, body, writer):
        if path == "/burst":
            await self.burst.wait()
        if path != "/echo":
            body = b"%d" % writer.get_extra_info("peername")[1]
        status = b"429 Slow\r\nRetry-After: 120" if path == "/throttled" else b"200 OK"
        missing = path in ("/stalled", "/cut")
        head = b"HTTP/1.1 %b\r\nContent-Length: %d\r\n\r\n" % (status, len(body) + missing)
        if path not in ("/silent", "/hang-up") and not self.frozen:
            writer.write(head + body)
        if path in ("/cut", "/hang-up", "/last"):
            raise EOFError


@pytest.fixture
def server():
    return Server()


@contextlib.asynccontextmanager
async def serving(server, certificate, key):
    """Yield the server's URL, and at the end wait for the client to close every connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0, ssl=context) as listener:
        yield f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        await server.until(lambda: not server.open)


@pytest.fixture
def keys(tmp_path):
    return write_certificate(tmp_path)


@pytest.fixture
async def api(server, keys):
    async with serving(server, *keys) as url:
        access = ClusterAccess("provider", url, Credential(), keys[0].read_bytes())
        async with Api(access) as api:
            yield api


async def open_watch(api):
    events = api.watch("/stalled", {}, 600)
    assert (await anext(events))["type"] == OPENED
    return events


async def test_requests_after_a_burst_share_one_connection_so_that_the_rest_can_expire(api):
    burst = set(await asyncio.gather(*(api.read("GET", "/burst") for _ in range(BURST))))
    later = {await api.read("GET", "/later") for _ in range(BURST)}
    assert (len(burst), len(later)) == (BURST, 1)
    assert later < burst


async def test_idle_connections_are_closed(api, server, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.01)
    await asyncio.gather(*(api.read("GET", "/burst") for _ in range(BURST)))
    await server.until(lambda: not server.open)


async def test_a_large_body_goes_whole_in_both_directions(api):
    assert await api.read("POST", "/echo", "x" * LARGE) == b'"%b"' % (b"x" * LARGE)


async def test_a_connection_that_the_server_has_closed_is_not_used_again(api):
    assert await api.read("GET", "/last") != await api.read("GET", "/next")


async def test_a_changed_ca_or_proxy_applies_to_the_next_request(api, tmp_path_factory):
    await api.read("GET", "/first")
    access, other_ca = api.access, write_certificate(tmp_path_factory.mktemp("other"))[0]
    access.proxy_url = access.server.replace("https", "http")
    with pytest.raises(Unreachable, match="the proxy failed") as failure:
        await api.read("POST", "/second")
    assert not failure.value.sent
    api.access = dataclasses.replace(access, ca=other_ca.read_bytes(), proxy_url=None)
    with pytest.raises(Unreachable, match="its certificate is not trusted") as failure:
        await api.read("POST", "/third")
    assert failure.value.untrusted and not failure.value.sent


@pytest.mark.parametrize(
    ("method", "path", "times"),
    [("POST", "/hang-up", 1), ("PATCH", "/hang-up", 1), ("GET", "/hang-up", 2), ("GET", "/cut", 1)],
)
async def test_only_an_idempotent_request_with_no_answer_at_all_is_sent_again(
    api, server, method, path, times
):
    await api.read("GET", "/first")
    with pytest.raises(Unreachable) as failure:
        await api.read(method, path)
    assert failure.value.sent and server.requests[1:] == [(method, path)] * times


@pytest.mark.parametrize("path", ["/silent", "/stalled"])
async def test_a_request_ends_at_its_deadline_and_its_connection_with_it(api, path):
    first = await api.read("GET", "/first")
    with pytest.raises(Unreachable, match="no answer in time") as failure:
        await api.read("GET", path, timeout=0.05)
    assert failure.value.sent and await api.read("GET", "/next") != first


@pytest.mark.parametrize("path", ["/silent", "/stalled"])
async def test_a_cancelled_request_leaves_no_answer_for_the_next_one(api, server, path):
    request = asyncio.create_task(api.read("GET", path))
    await server.until(lambda: server.requests)
    request.cancel()
    await server.until(lambda: not server.open)


async def test_closing_ends_the_requests_under_way_and_repeats_none(api, server):
    request = asyncio.create_task(api.read("GET", "/silent"))
    await server.until(lambda: server.requests)
    await api.__aexit__()
    with pytest.raises(Unreachable, match="the connection was closed"):
        await request
    assert len(server.requests) == 1


async def test_a_request_with_no_answer_ends_the_watches_that_are_silent_too(api):
    events = await open_watch(api)
    with pytest.raises(Unreachable):
        await api.read("GET", "/silent", timeout=0.05)
    assert [event async for event in events] == []


async def test_a_move_to_another_server_ends_all_that_waits_for_the_frozen_one(
    api, server, keys, monkeypatch
):
    monkeypatch.setattr("vk.kube.api.SLOW_REQUEST", 0.01)
    monkeypatch.setattr(failover, "HEAD_START", 0.01)
    events = await open_watch(api)
    await api.read("GET", "/first")  # So that the write has a connection, and is sent at once.
    async with serving(other := Server(), *keys) as url:
        server.frozen, api.alternates = True, [url]
        with pytest.raises(Unreachable, match="the connection was closed"):
            await api.read("POST", "/write")
        assert [event async for event in events] == []
        monkeypatch.undo()
        await api.read("GET", "/next")
        assert other.requests == [("GET", "/readyz"), ("GET", "/next")]
        await api.__aexit__()


async def test_an_error_has_the_wait_that_the_server_asked_for(api):
    with pytest.raises(ApiError) as failure:
        await api.read("GET", "/throttled")
    assert (failure.value.status, failure.value.retry_after) == (429, 120)


def test_a_request_names_its_host_and_keeps_the_servers_path():
    request = encode_request("POST", "https://[::1]:443/k8s/a?b=c", [("As", "zoë")], None)
    head = "POST /k8s/a?b=c HTTP/1.1\r\nHost: [::1]\r\nAs: zoë\r\nContent-Length: 0\r\n\r\n"
    assert request == head.encode()


@pytest.mark.parametrize(("path", "value"), [("/a\r\nAs: root", "me"), ("/a", "me\nAs: root")])
def test_no_text_can_add_a_header(path, value):
    with pytest.raises(ValueError, match="control character"):
        encode_request("GET", f"https://host{path}", [("As", value)], None)


def test_a_slow_reader_gets_all_of_an_answer_after_which_the_server_closes(keys):
    body = bytes(LARGE // 10)

    async def read_slowly():
        context = ssl.create_default_context(cafile=keys[0])
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"https://127.0.0.1:{listener.getsockname()[1]}"
            answering = asyncio.create_task(asyncio.to_thread(answer_and_close, listener))
            with contextlib.closing(connections.Pool()) as pool:
                route, due = connections.Route(url, context, None), time.monotonic() + 60
                request = encode_request("GET", url, [], None)
                with await pool.send(route, "GET", request, due, due) as response:
                    pieces = []
                    while piece := await response.read_some():
                        pieces.append(piece)
                        await asyncio.wait([answering], timeout=0.05)
                        for _ in range(20):  # Turns in which the loop can read up to the EOF.
                            await asyncio.sleep(0)
            await answering
        return b"".join(pieces)

    def answer_and_close(listener):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*keys)
        with context.wrap_socket(listener.accept()[0], server_side=True) as sock:
            sock.recv(1024)
            sock.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    assert len(uvloop.run(read_slowly())) == len(body)


@pytest.mark.parametrize("fault", ["closes", "is frozen"])
async def test_a_names_next_address_is_tried_if_the_first_fails_its_handshake(
    api, fault, monkeypatch
):
    bad = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
    with contextlib.closing(bad), socket.create_server(("127.0.0.1", 0)) as frozen:
        first = frozen if fault == "is frozen" else bad.sockets[0]
        resolve = connections.dial.direct_addresses

        async def two_addresses(*arguments):
            (good,) = await resolve(*arguments)
            return [(*good[:4], first.getsockname()), good]

        monkeypatch.setattr(connections.dial, "direct_addresses", two_addresses)
        monkeypatch.setattr(connections, "CONNECT_TIMEOUT", 2 if first is frozen else 60)
        assert await api.read("POST", "/echo", {"a": 1}) == b'{"a":1}'
