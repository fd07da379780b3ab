"""The webhook on the kubelet's port: who gets it, what it answers, and with which certificate."""

import asyncio
import base64
import json
import socket
import ssl
from types import SimpleNamespace

import aiohttp
import pytest

from tests.lab import pod
from vk.identity.certificate import self_signed
from vk.kube import tls
from vk.kubelet import port as ports
from vk.peering.config import Options
from vk.peering.live import LiveOptions
from vk.runtime import serving
from vk.webhook import rules, server
from vk.webhook.certificate import context_from
from vk.webhook.reviews import Reviews

HOST = "vk-edge-webhook.home.svc"
PAIR = self_signed("vk-edge-webhook", HOST)


def secret(certificate, key):
    return {"data": {"tls.crt": base64.b64encode(certificate), "tls.key": base64.b64encode(key)}}


@pytest.fixture
async def shared():
    """A port with the webhook, to which no kubelet API is attached yet."""
    reviews = server.ReviewServer(Reviews("edge", None, LiveOptions(Options(), {})).by_path)
    context = context_from(secret(*PAIR), HOST)
    webhook = SimpleNamespace(host=HOST, serve=lambda sock: reviews.serve(sock, context))
    with serving.listen("127.0.0.1", 0, "") as listener:
        port = ports.Port(listener, webhook)
        running = asyncio.create_task(port.run())
        yield SimpleNamespace(port=port, address=listener.getsockname(), reviews=reviews)
        running.cancel()
        await asyncio.wait([running])
    assert running.cancelled()


async def post(shared, path, body):
    url, context = f"https://127.0.0.1:{shared.address[1]}{path}", tls.client_context(PAIR[0], None)
    async with (
        aiohttp.ClientSession() as client,
        client.post(url, data=body, ssl=context, server_hostname=HOST) as response,
    ):
        return response.status, await response.read()


def greeting(host):
    """The bytes with which a TLS client asks for `host`."""
    sent = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=host)
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    return sent.read()


async def test_it_answers_a_review_however_deep_or_large_and_refuses_anything_else(shared, caplog):
    deep = '{"f:a":' * 1100 + "{}" + "}" * 1100
    made = pod("p", "x" * (2 << 20), metadata={"managedFields": [{"fieldsV1": "DEEP"}]})
    request = {"uid": "1", "namespace": "ci", "object": made}
    body = json.dumps({"request": request}).replace('"DEEP"', deep)
    response = json.loads((await post(shared, "/always?timeout=5s", body))[1])["response"]
    assert (response["uid"], response["allowed"]) == ("1", True)
    patch = json.loads(base64.b64decode(response["patch"]))
    assert patch == rules.always(made, "edge", volumes=False)
    odd = json.dumps({"request": request | {"object": {"spec": 7}}})
    for path in ("/always", "/overflow", "/claims"):
        for junk in ("", "[]", "{}", odd):
            assert (await post(shared, path, junk))[0] == 400
    assert (await post(shared, "/manual", "{}"))[0] == 404
    assert (await post(shared, "/always", "x" * (server.MAX_BODY + 1)))[0] == 413

    context = tls.client_context(PAIR[0], None)
    reader, writer = await asyncio.open_connection(
        *shared.address, ssl=context, server_hostname=HOST
    )
    writer.write(b"\x00 not HTTP\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert not [each for each in caplog.records if each.name.startswith("vk")]


async def test_a_greeting_in_pieces_still_reaches_the_webhook(shared):
    reader, writer = await asyncio.open_connection(*shared.address)
    hello = greeting(HOST)
    for piece in (hello[:3], hello[3:40], hello[40:]):
        writer.write(piece)
        await asyncio.sleep(0.03)
    assert (await reader.read(1))[0] == ports.TLS_HANDSHAKE
    writer.close()


@pytest.mark.parametrize("sent", [greeting("edge"), b"GET / HTTP/1.1\r\n"], ids=["tls", "text"])
async def test_any_other_client_waits_for_the_kubelet_api_with_its_bytes_unread(shared, sent):
    async def echo(sock, _):
        sock.send(sock.recv(1 << 16))

    reader, writer = await asyncio.open_connection(*shared.address)
    writer.write(sent)
    assert (await post(shared, "/manual", ""))[0] == 404
    shared.port.attach(echo)
    assert await reader.read() == sent
    writer.close()


async def test_too_many_connections_close_the_oldest_and_the_webhook_still_answers(
    shared, monkeypatch
):
    monkeypatch.setattr(ports, "MAX_UNAUTHORIZED", 3)
    context = tls.client_context(PAIR[0], None)
    reader, writer = await asyncio.open_connection(
        *shared.address, ssl=context, server_hostname=HOST
    )
    silent = [socket.create_connection(shared.address) for _ in range(3)]
    assert await reader.read() == b""
    assert (await post(shared, "/manual", ""))[0] == 404
    for each in (writer, *silent):
        each.close()


@pytest.mark.parametrize(
    "stored",
    [
        None,
        {},
        {"data": {"tls.crt": "!", "tls.key": "Q"}},
        secret(PAIR[0], self_signed("other")[1]),
        secret(*self_signed("vk-edge-webhook", "vk-edge-webhook.elsewhere.svc")),
        secret(*self_signed("no-host")),
    ],
)
def test_a_certificate_that_cannot_serve_the_host_is_not_used(stored):
    assert context_from(stored, HOST) is None
