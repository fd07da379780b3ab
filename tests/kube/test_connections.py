import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from vk.kube.connections import new_pool

BURST = 8


async def test_requests_after_a_burst_share_one_connection_so_that_the_rest_can_expire():
    all_arrived = asyncio.Barrier(BURST)

    async def client_port(request):
        if request.path == "/burst":
            await all_arrived.wait()
        return web.Response(text=str(request.transport.get_extra_info("peername")[1]))

    app = web.Application()
    app.router.add_get("/{any}", client_port)
    async with Server(app) as server, aiohttp.ClientSession(connector=new_pool(None)) as session:

        async def ask(path):
            async with session.get(server.make_url(path)) as response:
                return await response.text()

        burst = set(await asyncio.gather(*(ask("/burst") for _ in range(BURST))))
        later = {await ask("/later") for _ in range(BURST)}
    assert (len(burst), len(later)) == (BURST, 1)
    assert later < burst
