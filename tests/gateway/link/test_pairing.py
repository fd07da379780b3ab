"""What a private provider's link adds: a one-time key, a loopback port, and whole endings."""

import asyncio
import base64
import contextlib
import json
import socket
import subprocess
import sys

import msgspec
import pytest

from tests.gateway.link.support import HOST, KEYS, refusals, talks, until
from tunnel import sockets
from vk.agent.link import ApiServer, generate_own_key
from vk.errors import VkError
from vk.kube.credentials import ClusterAccess, Credential
from vk.link import Direct, Failure, Keys, Links, generate_keys, handshake, pairing
from vk.link.failure import LinkError
from vk.link.keys import Trust
from vk.link.pairing import Grant, Hello, Offer
from vk.link.relay import Refused, Relay
from vk.link.routes import tls_name_for

GRANT = {"name": "a", "id": "b", "namespace": "c", "ca": "", "tlsName": "10.43.0.1", "token": "t"}


def token(expires=2e9):
    claims = json.dumps({"sub": "system:serviceaccount:vk-home:vk-home-dial", "exp": expires})
    return f"head.{base64.urlsafe_b64encode(claims.encode()).decode().rstrip('=')}.signature"


def offer(**fields):
    keys = generate_keys()[0]
    pems = {name: pem.decode().strip() for name, pem in vars(keys).items()}
    usual = {"server": "https://192.0.2.1:6443", "namespace": "vk-home", "name": "home"}
    usual |= {"ca": pems["certificate"], "token": token(), "tls_name": "10.43.0.1"}
    return Offer(**pems | usual | fields)


class Echo:
    """Stands where vk accepts an offer, and sends each Hello back."""

    def __init__(self, keys):
        self.one_time = Trust(keys)

    async def pair(self, wire, trust):
        await pairing.send(wire, await pairing.receive(wire, Hello))


async def test_the_one_time_key_opens_no_link_and_leaves_the_lasting_one_alone(world):
    links, listener, (own, agents) = Links("vk"), world.listener(), generate_keys()
    links.set_keys(KEYS[1])
    world.start(links.serve(listener, echo := Echo(own)))
    route = Direct(*listener.getsockname())

    with contextlib.closing(await handshake.connect(route, Trust(agents))) as wire:
        await pairing.send(wire, Hello("x" * 20_000))
        assert await pairing.receive(wire, Hello) == Hello("x" * 20_000)
    assert not links.up
    world.gateway("agent", KEYS[0]).dial(route)
    await until(lambda: links.up)

    echo.one_time = None
    with pytest.raises(LinkError) as refused:
        await handshake.connect(route, Trust(agents))
    assert refused.value.failure is Failure.WRONG_KEYS
    links.set_keys(None)
    assert not links.up


async def test_a_slow_reader_gets_all_that_the_server_had_delivered_before_its_reset(world):
    near, far = await world.pair()
    listener = world.listener()
    address = listener.getsockname()
    relay = Relay(far.links, far.admit, lambda *_: [address], finish_after_reset=True)
    world.start(relay.run())
    port = near.relay.listen_on_loopback(pairing.TARGET)
    client = await world.connect(port)
    server = await world.accept(listener)
    await talks(client, server)

    written = await server.fill()
    unsent = sockets.undelivered(server.sock)
    server.reset()
    await client.send(b"a ping that nobody reads")
    await asyncio.sleep(0.05)

    assert len(await client.read()) == written - unsent
    client.sock.shutdown(socket.SHUT_WR)
    await until(lambda: not relay.connections)


async def test_the_agent_connects_vk_to_the_api_server_and_to_nothing_else(world):
    near, far = await world.pair()
    api, other = world.listener(), world.listener()
    server = ApiServer(f"https://{HOST}:{api.getsockname()[1]}")
    await server.look_up()
    world.start(Relay(far.links, resolve=server.resolve).run())

    client = await world.connect(near.relay.listen_on_loopback(pairing.TARGET))
    await talks(client, await world.accept(api))
    before, address = refusals("UnknownTarget"), f"{HOST}:{other.getsockname()[1]}"
    for target in (address, f"{pairing.TARGET}/{address}", "default/kubernetes"):
        client = await world.connect(near.relay.listen_on_loopback(target))
        with pytest.raises(ConnectionResetError):
            await client.receive()
    assert refusals("UnknownTarget") == before + 3
    with pytest.raises(Refused):
        server.resolve(pairing.TARGET, "UDP", "vk/node")


async def test_the_agent_gets_a_working_key_and_never_loads_the_library_for_it(world):
    own, (vks, _) = await generate_own_key(), generate_keys()
    certificate, key = own.certificate.encode(), own.key.encode()
    vk = world.gateway("vk", Keys(vks.certificate, vks.key, certificate)).serve()
    world.gateway("agent", Keys(certificate, key, vks.certificate)).dial(vk.port)
    await until(lambda: vk.links.up)

    code = "import sys, vk.daemon.agent, vk.agent.link; print(*sys.modules)"
    assert b"cryptography" not in subprocess.check_output([sys.executable, "-c", code]).split()


async def test_the_loopback_port_is_closed_to_other_addresses(world):
    port = world.gateway("vk", None).relay.listen_on_loopback(pairing.TARGET)
    await world.connect(port, HOST)
    with pytest.raises(ConnectionRefusedError):
        await world.connect(port, "127.0.0.2")


def test_an_offer_survives_its_secret_and_the_line_ends_of_a_copy_by_hand():
    made = offer()
    data = {
        key: base64.b64encode(base64.b64decode(text).replace(b"\n", b"\r\n") + b"\r\n").decode()
        for key, text in pairing.to_data(made).items()
    }
    assert pairing.from_secret({"data": data}, Offer) == made
    assert made.token not in repr(made) and "PRIVATE" not in repr(made)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("server", "http://192.0.2.1"),
        ("name", "home/../../secrets"),
        ("namespace", ""),
        ("token", "two words"),
        ("token", token(0)),
        ("token", token(float("inf"))),
        ("tlsName", "a..b"),
    ],
)
def test_an_offer_with_an_unusable_field_is_no_offer(key, text):
    data = pairing.to_data(offer()) | {key: base64.b64encode(text.encode()).decode()}
    assert pairing.from_secret({"data": data}, Offer) is None


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "a,vk/consumer=other"},
        {"id": "b\n"},
        {"token": "t\r\nImpersonate-User: admin"},
        {"namespaces": {"one": "same", "two": "same"}},
        {"namespaces": {"one": "../kube-system"}},
    ],
)
def test_a_grant_cannot_put_more_than_a_name_in_a_selector_a_path_or_a_header(fields):
    assert pairing.decode(msgspec.json.encode(GRANT), Grant).name == "a"
    with pytest.raises(VkError, match="malformed Grant"):
        pairing.decode(msgspec.json.encode(GRANT | fields), Grant)


@pytest.mark.parametrize(
    ("server", "name"),
    [
        ("https://192.0.2.7:6443", "10.43.0.1"),
        ("https://[2001:db8::7]", "10.43.0.1"),
        ("https://api.example:6443", None),
    ],
)
def test_an_ip_address_need_not_be_in_the_consumers_certificate(server, name):
    in_cluster = ClusterAccess("consumer", "https://10.43.0.1:443", Credential())
    assert tls_name_for(server, in_cluster) == name
    assert offer().route(server).access.tls_name == name
