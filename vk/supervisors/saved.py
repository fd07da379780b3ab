"""Stores the list of the consumer's servers with the node's keys, for the next start."""

import asyncio
import json
import logging

from vk.errors import VkError
from vk.identity.state import SERVERS
from vk.identity.store import Store
from vk.kube.backoff import Backoff
from vk.kube.dial import check_url
from vk.supervisors.discovery import Servers

log = logging.getLogger(__name__)


async def load_servers(store: Store) -> list[str]:
    """Return the servers that the last run stored, in case the configured one is gone."""
    try:
        stored = json.loads((await store.read(SERVERS))[SERVERS])
        return [check_url(url, "a server") for url in stored]
    except (VkError, KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return []


async def save_servers(servers: Servers, store: Store) -> None:
    """Write the list to `store` after each change, for `load_servers`. Runs until cancelled."""
    changed, backoff = asyncio.Event(), Backoff(1.0, 60.0)
    servers.listen(changed.set)
    while True:
        await changed.wait()
        changed.clear()
        try:
            await store.write({SERVERS: json.dumps(servers.urls).encode()})
        except VkError as error:
            log.debug("cannot store the list of servers: %s", error)
            changed.set()
            await backoff.wait()
