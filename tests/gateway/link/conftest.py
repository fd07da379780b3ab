import asyncio
import contextlib
import logging

import pytest
import uvloop

from tests.gateway.link.support import World
from tests.tunnel.conftest import leaves_nothing  # noqa: F401
from vk.link import link, redial


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def world(caplog, leaves_nothing):  # noqa: F811
    """Owns a test's gateways and sockets, and fails it if a gateway logs an error."""
    async with contextlib.AsyncExitStack() as stack:
        yield World(stack)
    await asyncio.sleep(0)
    assert not [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.fixture
async def pair(world):
    """A dialling and a listening gateway, linked."""
    return await world.pair()


@pytest.fixture
def quick(monkeypatch):
    """A link's seconds pass ten times as fast."""
    monkeypatch.setattr(link, "TICK", link.TICK / 10)
    monkeypatch.setattr(redial, "ROUND", redial.ROUND / 10)
    monkeypatch.setattr(redial, "SHORTEST_PAUSE", redial.SHORTEST_PAUSE / 10)
