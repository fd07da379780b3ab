import asyncio

from tests.lab.manifests import resource
from tests.lab.waiting import PATIENCE
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.cache import Cache, key_of
from vk.kube.resources import SECRETS


async def test_an_object_that_trips_one_listener_stops_nothing_else(consumer, namespace, caplog):
    async with Api(kubeconfig.load("consumer", None, "consumer")) as api:
        cache, seen = Cache(api, SECRETS, namespace), asyncio.Queue()
        cache.listen(lambda old, new: new["data"])
        cache.listen(lambda old, new: seen.put_nowait(key_of(new)[1]))
        running = asyncio.create_task(cache.run())
        for name in ("odd", "next"):
            consumer.create(resource("v1", "Secret", name, namespace))
            assert await asyncio.wait_for(seen.get(), PATIENCE) == name
        running.cancel()
    assert "cannot handle a change to odd of the consumer's secrets" in caplog.text
