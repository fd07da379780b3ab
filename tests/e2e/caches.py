"""Running a Cache in a test's own process."""

import asyncio
from contextlib import asynccontextmanager

from tests.lab.waiting import PATIENCE
from vk.kube import kubeconfig
from vk.kube.api import Api


def connect(cluster):
    return Api(kubeconfig.load(cluster.context, str(cluster.kubeconfig), cluster.context))


@asynccontextmanager
async def running(*caches):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(cache.run()) for cache in caches]
        yield
        for task in tasks:
            task.cancel()


async def until(condition):
    """As `wait_for`, but the event loop runs meanwhile."""
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.02)


def names(cache):
    return {name for _, name in cache.keys()}  # noqa: SIM118


def changes(cache):
    """A list that gains the name of each object that changes."""
    heard = []
    cache.listen(lambda old, new: heard.append((new or old)["metadata"]["name"]))
    return heard
