"""Makes a replica of vk that has no link give up the Lease and its tunnels to one that has.

If no replica has a link, one still leads, to make offers and to report the outage on the Node.
A pod's readiness must not depend on the link, so a replica that has none asks the others directly.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from vk.kube.cache import Cache
from vk.kube.resources import PODS, Json
from vk.kube.status import deleting
from vk.link import Links
from vk.peering.names import PEERING_LABEL
from vk.peering.release import Release
from vk.runtime import http, serving

log = logging.getLogger(__name__)

PATH = "/linked"
POLL_INTERVAL = 1.0
ASK_TIMEOUT = 2.0


def _trim(pod: Json) -> Json:
    """Keep a pod's name, and its address if the Service leads to it."""
    metadata = {key: pod["metadata"][key] for key in ("namespace", "name", "resourceVersion")}
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    serves = conditions.get("Ready") == "True" and not deleting(pod)
    return {"metadata": metadata, "address": pod["status"].get("podIP") if serves else None}


class Siblings:
    """Tells the agent which replicas to dial, and pauses work while only others have a link."""

    def __init__(self, release: Release, links: Links, linked: asyncio.Event, port: int) -> None:
        self._links = links
        self._linked = linked
        self._port = port
        self._addresses: dict[str, str] = {}  # By the name of each ready pod.
        self._active, self._standing_back = asyncio.Event(), asyncio.Event()
        selector = f"{PEERING_LABEL}={release.name},app.kubernetes.io/component=node"
        self._pods = Cache(release.api, PODS, release.namespace, labels=selector, trim=_trim)
        self._pods.listen(lambda *_: self._pods_changed())

    def routes(self) -> dict[str, http.Handler]:
        """Return the HTTP route at which the other replicas ask whether this one has a link."""

        async def linked(_: http.Request) -> http.Response:
            return http.Response(200 if self._linked.is_set() else 503)

        return {PATH: linked}

    async def run(self) -> None:
        """While this replica has no link, keep asking the others whether they have one."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._pods.run())
            await serving.wait_at_most(ASK_TIMEOUT, self._pods.synced)
            while True:
                others = () if self._linked.is_set() else self._addresses.values()
                answers = await asyncio.gather(*map(self._has_link, others))
                self._stand_back(any(answers) and not self._linked.is_set())
                if self._linked.is_set():
                    await asyncio.sleep(POLL_INTERVAL)
                else:
                    await serving.wait_at_most(POLL_INTERVAL, self._linked)

    async def unless_standing_back(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `work`. Cancel it while only other replicas have a link, and then start it again."""
        while True:
            await self._active.wait()
            async with asyncio.TaskGroup() as group:
                working = group.create_task(work())
                await self._standing_back.wait()
                working.cancel()

    def _stand_back(self, back: bool) -> None:
        """Pause the work under `unless_standing_back`, or resume the work if `back` is false."""
        if back and self._active.is_set():
            log.warning("another replica has a link, and takes the Lease and the tunnels")
        (self._standing_back if back else self._active).set()
        (self._active if back else self._standing_back).clear()

    async def _has_link(self, address: str) -> bool:
        """Ask the replica at `address` whether it has a link. No answer counts as no."""
        with contextlib.suppress(OSError):
            async with http.get(address, self._port, PATH, ASK_TIMEOUT) as (status, _):
                return status == 200
        return False

    def _pods_changed(self) -> None:
        """Record the addresses of vk's replicas, and pass them on for the agent to dial."""
        ready = (pod for pod in self._pods.values() if pod["address"])
        self._addresses = {pod["metadata"]["name"]: pod["address"] for pod in ready}
        self._links.set_replicas(self._addresses)
