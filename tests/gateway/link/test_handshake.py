import asyncio
import contextlib
import dataclasses
import ssl

import pytest
from cryptography import x509

from tests.gateway.link.support import HOST, KEYS, Peer, talks, until
from tests.ports import free_port
from vk.errors import VkError
from vk.kube import tls
from vk.kube.credentials import ClusterAccess, Credential
from vk.link import Failure, Keys, Links, ThroughApi, generate_keys, handshake, listener
from vk.link.keys import Trust

PATH = "/api/v1/namespaces/vk/services/edge:link/proxy/"


def request(pair_id):
    return b"GET / HTTP/1.1\r\nHost: x\r\nUpgrade: vk-link.v1\r\nVk-Link-Pair: %s\r\n\r\n" % pair_id


async def all_said(peer: Peer):
    with contextlib.suppress(ConnectionResetError):
        return await peer.read()
    return b""


async def https_front(world, answer):
    """An HTTPS server that passes each request on to a port, or answers it with a status."""
    keys, _ = generate_keys()
    heads = []

    async def carry(reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if answer < 600:
            writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % answer)
            writer.close()
        else:
            far_reader, far_writer = await asyncio.open_connection(HOST, answer)
            far_writer.write(heads[-1])
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    context = tls.server_context(keys.certificate + keys.key, keys.certificate)
    server = await asyncio.start_server(serve, HOST, 0, ssl=context)
    world.stack.callback(server.close)
    name = x509.load_pem_x509_certificate(keys.certificate).subject.rfc4514_string()[3:]
    url = f"https://{HOST}:{server.sockets[0].getsockname()[1]}/prefix"
    access = ClusterAccess("provider", url, Credential("t0ken"), keys.certificate, name)
    return ThroughApi(access, PATH), heads


async def failure_of(gateway):
    await until(lambda: gateway.links.failure)
    return gateway.links.failure


async def test_a_link_runs_inside_https_with_the_accesses_token_and_name(world):
    far = world.gateway("far", KEYS[1]).serve()
    route, heads = await https_front(world, far.port)
    near = world.gateway("near", KEYS[0]).dial(route)
    await until(lambda: near.links.up)
    client, server = await world.connection(near, far)
    data = bytes(range(256)) * 8000
    assert (await asyncio.gather(client.send(data), server.read(len(data))))[1] == data
    assert heads[0].startswith(f"GET /prefix{PATH} HTTP/1.1\r\n".encode())
    assert b"\r\nAuthorization: Bearer t0ken\r\n" in heads[0]
    assert b"\r\nConnection: Upgrade\r\n" in heads[0]


@pytest.mark.parametrize(
    ("status", "failure"),
    [(401, "Forbidden"), (403, "Forbidden"), *((s, "NoGateway") for s in (200, 404, 500, 503))],
)
async def test_a_status_becomes_a_failure_that_names_it(world, status, failure):
    route, _ = await https_front(world, status)
    reason, sentence = await failure_of(world.gateway("near", KEYS[0]).dial(route))
    assert reason == failure
    assert str(status) in sentence
    assert "t0ken" not in sentence


async def test_a_closed_port_and_an_untrusted_server_are_unreachable(world):
    route, heads = await https_front(world, 200)
    route.access.ca = KEYS[0].certificate
    for each in (free_port(), route):
        reason, _ = await failure_of(world.gateway("near", KEYS[0]).dial(each))
        assert reason is Failure.UNREACHABLE
    assert not heads


async def test_nothing_crosses_in_the_clear(world):
    near, far = await world.pair(cable=True)
    await talks(*await world.connection(near, far))
    assert near.cable.seen
    for secret in (b"ping", b"shop/db", b"replica", b"vk-gateway"):
        assert secret not in near.cable.seen


@pytest.mark.parametrize("impostor", ["dials", "listens"])
@pytest.mark.parametrize("knows_the_pair", [False, True])
async def test_an_end_without_the_pinned_key_gets_no_link(world, impostor, knows_the_pair):
    honest = world.gateway("honest", KEYS[0])
    forged = dataclasses.replace(generate_keys()[0], peer_certificate=KEYS[0].certificate)
    other = world.gateway("impostor", forged)
    if knows_the_pair:
        other.links._trust.pair_id = Trust(KEYS[0]).pair_id
    dialler, server = (other, honest) if impostor == "dials" else (honest, other)
    dialler.dial(server.serve().port)
    for gateway in (honest, other):
        assert (await failure_of(gateway))[0] is Failure.WRONG_KEYS


@pytest.mark.parametrize("fault", ["no certificate", "TLS 1.2"])
async def test_a_client_with_weaker_tls_gets_no_link(world, fault):
    far, near = world.gateway("far", KEYS[1]).serve(), world.gateway("near", KEYS[0])
    trust = near.links._trust
    if fault == "TLS 1.2":
        trust.client.minimum_version = trust.client.maximum_version = ssl.TLSVersion.TLSv1_2
    else:
        trust.client = tls.client_context(None, None, insecure=True)
    near.dial(far.port)
    assert (await failure_of(far))[0] is Failure.WRONG_KEYS


@pytest.mark.parametrize(
    "said",
    [b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"\x16\x03\x01\x02\x00\x01", b"A" * 100_000, b""],
    ids=["http", "tls", "endless", "silent"],
)
async def test_a_stranger_is_told_nothing(world, said, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_TIMEOUT", 0.2)
    far = world.gateway("far", KEYS[1]).serve()
    stranger = await world.connect(far.port)
    await stranger.send(said)
    assert await all_said(stranger) == b""
    assert far.links.failure is None


async def test_a_dial_that_names_other_keys_never_sees_the_certificate(world):
    stranger = await world.connect(world.gateway("far", KEYS[1]).serve().port)
    await stranger.send(request(b"guess"))
    head, _, rest = (await all_said(stranger)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 421 ")
    assert not rest


@pytest.mark.parametrize(
    "said", [b"GET /", request(Trust(KEYS[0]).pair_id)], ids=["slow", "replay"]
)
async def test_strangers_that_linger_are_few_and_keep_no_dial_out(world, monkeypatch, said):
    monkeypatch.setattr(listener, "MAX_UNKNOWN", 8)
    monkeypatch.setattr(listener, "MAX_HANDSHAKES", 8)
    far = world.gateway("far", KEYS[1]).serve()
    slow_dial = await world.connect(far.port, source="127.0.0.2")
    strangers = [await world.connect(far.port) for _ in range(40)]
    for stranger in strangers:
        stranger.sock.send(said)
    near = world.gateway("near", KEYS[0]).dial(far.port)
    await until(lambda: near.links.up)
    for stranger in strangers[:30]:
        await all_said(stranger)
    await slow_dial.send(request(Trust(KEYS[0]).pair_id))
    assert (await slow_dial.receive()).startswith(b"HTTP/1.1 101 ")


def test_keys_hold_whatever_the_clock_says_and_are_not_shown():
    certificate = x509.load_pem_x509_certificate(KEYS[0].certificate)
    years = certificate.not_valid_before_utc.year, certificate.not_valid_after_utc.year
    assert years == (1970, 9999)
    assert "PRIVATE" not in repr(KEYS[0])


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Keys)])
@pytest.mark.parametrize("value", [b"", b"\xff", KEYS[1].key], ids=["empty", "binary", "other key"])
def test_bad_pem_is_an_error(field, value):
    with pytest.raises(VkError, match="not usable PEM"):
        Links("a").set_keys(dataclasses.replace(KEYS[0], **{field: value}))
