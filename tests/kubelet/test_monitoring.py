"""The port for probes and metrics, and the requests that vk's pods make of one another."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from vk.runtime import http, serving

LOOPBACK = "127.0.0.1"
PATIENCE = 30.0


@pytest.fixture
async def pod():
    """A monitoring port. Its /lines streams what is put in `pieces`, and its /broken fails."""
    pod = SimpleNamespace(ready=False, pieces=asyncio.Queue(), stream_ended=asyncio.Event())

    async def pieces():
        try:
            while piece := await pod.pieces.get():
                yield piece
        finally:
            pod.stream_ended.set()

    async def lines(request):
        pod.source = request.source
        return http.Response(200, pieces())

    async def broken(_):
        raise KeyError("a fault")

    listener = serving.listen(LOOPBACK, 0, "")
    pod.port = listener.getsockname()[1]
    pod.get = lambda path, silence=PATIENCE: http.get(LOOPBACK, pod.port, path, silence)
    async with contextlib.AsyncExitStack() as stack:
        pod.stop, more = stack.aclose, {"/lines": lines, "/broken": broken}
        await stack.enter_async_context(serving.monitoring(listener, lambda: pod.ready, more))
        yield pod


async def status(pod, path):
    async with pod.get(path) as (code, _):
        return code


async def exchange(pod, sent):
    """Send bytes, and return all that arrives until the server closes the connection."""
    reader, writer = await asyncio.open_connection(LOOPBACK, pod.port)
    with contextlib.closing(writer):
        writer.write(sent)
        return await reader.read()


async def test_a_pod_is_alive_before_it_is_ready_and_serves_its_metrics(pod):
    paths = "/livez", "/readyz", "/other"
    assert [await status(pod, path) for path in paths] == [200, 503, 404]
    pod.ready = True
    assert await status(pod, "/readyz?verbose") == 200
    async with pod.get("/metrics") as (_, lines):
        assert [line async for line in lines if line.startswith(b"vk_tasks ")]


async def test_one_connection_carries_several_requests_whatever_their_bodies(pod):
    answers = await exchange(
        pod,
        b"HEAD /livez HTTP/1.1\r\nHost: a\r\n\r\n"
        b"POST /livez HTTP/1.1\r\nHost: a\r\nContent-Length: 3\r\n\r\nabc"
        b"GET /livez HTTP/1.0\r\n\r\n",
    )
    head, post, get = answers.split(b"HTTP/1.1 ")[1:]
    assert head.startswith(b"200") and head.endswith(b"\r\n\r\n")
    assert post.startswith(b"405")
    assert get.startswith(b"200") and get.endswith(b"\r\n\r\nok")


async def test_what_is_not_http_gets_an_error_and_no_line_in_the_log(pod, caplog):
    assert (await exchange(pod, b"\0 not HTTP\r\n\r\n")).startswith(b"HTTP/1.1 400")
    assert not caplog.records


async def test_a_handlers_fault_is_logged_and_the_port_goes_on(pod, caplog):
    assert (await status(pod, "/broken"), await status(pod, "/livez")) == (500, 200)
    assert "a fault" in caplog.text


async def test_an_idle_connection_is_closed(pod, monkeypatch):
    monkeypatch.setattr(http, "IDLE_TIMEOUT", 0.01)
    assert await exchange(pod, b"GET /livez") == b""


async def test_lines_arrive_as_they_are_written_and_whole(pod):
    async with pod.get("/lines") as (_, lines):
        pod.pieces.put_nowait(b"one\ntw")
        assert await anext(lines) == b"one"
        for piece in (b"o\nthree\ncut sh", b""):
            pod.pieces.put_nowait(piece)
        assert [line async for line in lines] == [b"two", b"three"]
    assert pod.source == LOOPBACK


async def test_a_stream_ends_on_the_server_once_its_client_has_gone(pod, caplog):
    assert await status(pod, "/lines") == 200
    while not pod.stream_ended.is_set():
        pod.pieces.put_nowait(b"heartbeat\n")
        await serving.wait_at_most(0.01, pod.stream_ended)
    assert not caplog.records


async def test_a_pod_that_falls_silent_stops_or_never_ends_a_line_is_an_os_error(pod):
    with pytest.raises(ConnectionError, match="too long"):
        async with pod.get("/lines") as (_, lines):
            pod.pieces.put_nowait(b"x" * (http.MAX_LINE + 1))
            await anext(lines)
    with pytest.raises(TimeoutError):
        async with pod.get("/lines", silence=0.05) as (_, lines):
            await anext(lines)
    with pytest.raises(ConnectionError):
        async with pod.get("/lines") as (_, lines):
            await pod.stop()
            await anext(lines)
    with pytest.raises(ConnectionRefusedError):
        await status(pod, "/livez")
