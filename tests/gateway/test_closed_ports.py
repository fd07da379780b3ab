"""How a gateway learns on which of the other cluster's ports nothing listens."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import pytest

from vk.errors import VkError
from vk.gateway import closed_ports
from vk.gateway.closed_ports import ClosedPorts

TARGET = "shop/web/a/80/TCP"


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A busy machine must not make a closed port count as one that cannot be tried."""
    monkeypatch.setattr(closed_ports, "DIAL_TIMEOUT", 20)
    monkeypatch.setattr(closed_ports, "ANSWER_TIMEOUT", 20)


@pytest.fixture
def server():
    """A port on loopback that refuses connections until it listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        sock.setblocking(False)
        yield sock


class Ends:
    """Both gateways, with a link that can be cut."""

    def __init__(self, locate):
        self.linked, self.answered, self._locate = True, 0, locate
        self.ports = ClosedPorts(self._ask, lambda: None)

    async def _ask(self, question):
        if not self.linked:
            raise VkError("there is no link")
        answer = await closed_ports.answer(question, self._locate)
        self.answered += 1
        return answer

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.01)


@asynccontextmanager
async def following(targets, locate):
    ends = Ends(locate)
    ends.ports.set_ready(set(targets))
    task = asyncio.create_task(ends.ports.run())
    try:
        await ends.until(lambda: ends.answered)
        yield ends
    finally:
        task.cancel()


async def test_a_port_is_closed_until_its_server_listens_and_again_after_a_failure(server):
    address = server.getsockname()
    async with following([TARGET], lambda _: [address]) as ends:
        assert TARGET in ends.ports.closed
        server.listen()
        await ends.until(lambda: not ends.ports.closed)
        server.shutdown(socket.SHUT_RD)
        ends.ports.suspect(TARGET)
        await ends.until(lambda: ends.ports.closed)


async def test_a_server_sees_no_connection_from_the_gateways_try(server):
    server.listen()
    tries, seen = 10, 0
    for _ in range(tries):
        async with following([TARGET], lambda _: [server.getsockname()]) as ends:
            assert not ends.ports.closed
        with suppress(BlockingIOError):
            server.accept()[0].close()
            seen += 1
    assert seen < tries / 2  # It does see one if this process stands still for 200 ms.


@pytest.mark.parametrize(("addresses", "closed"), [(None, False), ([], True)])
async def test_a_pod_with_no_address_is_closed_and_one_that_may_not_be_tried_is_not(
    addresses, closed
):
    async with following([TARGET], lambda _: addresses) as ends:
        assert bool(ends.ports.closed) is closed


async def test_a_port_is_open_if_a_fallback_would_take_the_connection(server):
    with socket.create_server(("127.0.0.1", 0)) as other:
        async with following(
            [TARGET], lambda _: [server.getsockname(), other.getsockname()]
        ) as ends:
            assert not ends.ports.closed


async def test_nothing_counts_as_closed_without_an_answer_or_once_it_is_not_ready():
    other = "shop/web/b/80/TCP"
    async with following([TARGET, other], lambda _: []) as ends:
        ends.ports.set_ready({other})
        assert list(ends.ports.closed) == [other]
        ends.linked = False
        await ends.until(lambda: not ends.ports.closed)


async def test_one_namespace_cannot_use_up_the_closed_ports():
    busy = [f"busy/web/a/{port}/TCP" for port in range(1, 2 * closed_ports.MAX_CLOSED)]
    async with following([*busy, TARGET], lambda _: []) as ends:
        assert TARGET in ends.ports.closed
        assert len(ends.ports.closed) == closed_ports.MAX_CLOSED_EACH + 1
