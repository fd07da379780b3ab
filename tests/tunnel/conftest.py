import asyncio
import gc

import pytest
import uvloop

from tests.tunnel.support import open_files, until


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture
async def leaves_nothing():
    """Fails a test that leaves a task or a socket behind, or lets an error reach the event loop."""
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
    tasks, files = len(asyncio.all_tasks()), open_files()
    gc.disable()  # The collector would close leaked sockets, and so hide them.
    try:
        yield
        await until(lambda: len(asyncio.all_tasks()) <= tasks and open_files() <= files)
    finally:
        gc.enable()
    assert not errors
