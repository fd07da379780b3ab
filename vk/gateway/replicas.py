"""The gateway's replicas in this cluster: which can carry traffic, and which is the leader.

A pod's status shows a dead node only after most of a minute, and never shows a lost link. So each
replica streams the status of the others, its siblings, directly from them.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass

import msgspec

from vk.gateway.endpoints import trim_pod
from vk.gateway.objects import Objects
from vk.gateway.settings import Settings
from vk.kube.api import Api
from vk.kube.resources import PODS, Json
from vk.kube.status import condition, deleting
from vk.peering.network import GATEWAY_LABEL, METRICS_PORT
from vk.peering.report import GatewayStatus
from vk.runtime import http
from vk.runtime.serving import wait_at_most

PATH = "/siblings"
HEARTBEAT = 1.0
SILENCE = 4.0  # A sibling that is silent for this long counts as dead.
RETRY = 0.3
SILENT_REASON = "SilentToSibling"  # Of a Ready condition that a sibling has set to False.


@dataclass(frozen=True)
class Replica:
    name: str
    node: str
    addresses: tuple[str, ...]
    created: str
    linked: bool
    draining: bool
    stale: bool


def leader(replicas: Iterable[Replica]) -> str | None:
    """Return the name of the replica that should lead: the oldest of the healthiest.

    Two may lead for a moment. That is safe, as ports are given out by compare-and-swap.
    """
    ranked = sorted(replicas, key=lambda r: (r.draining, r.stale, not r.linked, r.created, r.name))
    return ranked[0].name if ranked else None


def available(replicas: Iterable[Replica]) -> list[Replica]:
    """Return the replicas that can take new connections: linked, and not draining.

    Even the last replica drops out when it drains, as nobody could remove its endpoints later.
    """
    return [each for each in replicas if each.linked and not each.draining]


class Replicas:
    """Tracks the status of every replica, and serves this replica's status to the others.

    `status` returns this replica's status, or None until it can serve.
    """

    def __init__(
        self,
        api: Api,
        settings: Settings,
        status: Callable[[], GatewayStatus | None],
        changed: Callable[[], None],
    ) -> None:
        selector = f"{GATEWAY_LABEL}={settings.peering.name}"
        self.pods = Objects(api, PODS, [settings.namespace], _trim, labels=selector)
        self.addresses: set[str] = set()
        self._own = settings.replica
        self._status = status
        self._changed = changed
        self._known_pods: dict[str, Json] = {}
        self._statuses: dict[str, GatewayStatus | None] = {}
        self._pods_changed = asyncio.Event()
        self._subscribers: set[asyncio.Event] = set()
        self.pods.listen(lambda _: self._pod_changed())

    def alive(self) -> list[Replica]:
        """Return the replicas whose status is known, including this one once it serves."""
        statuses = self._statuses | {self._own: self._status()}
        return [
            Replica(
                name,
                pod["nodeName"],
                tuple(pod["addresses"]),
                pod["metadata"]["creationTimestamp"],
                linked=status.linked,
                draining=status.draining or deleting(pod),
                stale=status.stale,
            )
            for name, pod in sorted(self._known_pods.items())
            if (status := statuses.get(name))
        ]

    def statuses(self) -> list[GatewayStatus]:
        """Return the status of each replica that is alive."""
        return list(filter(None, (self._statuses | {self._own: self._status()}).values()))

    def behind_service(self) -> list[str]:
        """Return the names of the replicas that a dial to the gateway's Service may reach."""
        return [
            name for name, pod in self._known_pods.items() if pod["ready"] and not deleting(pod)
        ]

    def unheard(self) -> dict[str, str]:
        """Return the address of each sibling that is ready, but whose status does not arrive."""
        return {
            name: self._known_pods[name]["addresses"][0]
            for name in self.behind_service()
            if name in self._statuses and not self._statuses[name]
        }

    def heard(self) -> list[str]:
        """Return the address of each sibling that takes connections."""
        return [each.addresses[0] for each in available(self.alive()) if each.name != self._own]

    def with_port(self, name: str) -> list[str]:
        """Return the address of each live replica behind the Service that has this named port."""
        behind = self.behind_service()
        return [
            each.addresses[0]
            for each in self.alive()
            if each.name in behind
            if any(port[0] == name for port in self._known_pods[each.name]["ports"])
        ]

    @property
    def leading(self) -> bool:
        """Whether this replica is the leader. False until every older replica has been asked."""
        own = self._known_pods.get(self._own)
        untried = self._known_pods.keys() - self._statuses.keys() - {self._own}
        # An older sibling may be leading. A younger one is no reason to wait.
        if not own or any(_created(self._known_pods[name]) <= _created(own) for name in untried):
            return False
        return leader(self.alive()) == self._own

    def announce(self) -> None:
        """Tell the siblings at once that this replica's status has changed."""
        for subscriber in self._subscribers:
            subscriber.set()

    async def serve(self, request: http.Request) -> http.Response:
        """Stream this replica's status to a sibling, and refuse anyone else."""
        if request.source not in self.addresses:
            return http.Response(403)
        return http.Response(200, self._status_lines(), http.JSON)

    async def _status_lines(self) -> AsyncGenerator[bytes, None]:
        """Yield this replica's status as a line of JSON, at each change and each heartbeat."""
        due = asyncio.Event()
        self._subscribers.add(due)
        try:
            while status := self._status():
                due.clear()
                yield msgspec.json.encode(status) + b"\n"
                await wait_at_most(HEARTBEAT, due)
        finally:
            self._subscribers.discard(due)

    async def run(self) -> None:
        """Follow the status of each other replica, as pods come and go, until cancelled."""
        tasks: dict[tuple[str, str], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._pods_changed.clear()
                siblings = {
                    (name, pod["addresses"][0])
                    for name, pod in self._known_pods.items()
                    if name != self._own
                }
                for sibling in tasks.keys() - siblings:
                    tasks.pop(sibling).cancel()
                    self._statuses.pop(sibling[0], None)
                for sibling in siblings - tasks.keys():
                    tasks[sibling] = group.create_task(self._watch_sibling(*sibling))
                await self._pods_changed.wait()

    async def _watch_sibling(self, name: str, address: str) -> None:
        """Record each status that another replica streams, and reconnect until cancelled."""
        while True:
            refused = False
            with contextlib.suppress(OSError, ValueError):
                async with http.get(address, METRICS_PORT, PATH, SILENCE) as (code, lines):
                    # A sibling that refuses is alive, but has yet to see this replica's address.
                    refused = code == 403
                    if code == 200:
                        async for line in lines:
                            self._record_status(name, msgspec.json.decode(line, type=GatewayStatus))
            if not refused or name in self._statuses:
                self._record_status(name, None)
            await asyncio.sleep(RETRY)

    def _record_status(self, name: str, status: GatewayStatus | None) -> None:
        """Store a replica's status, None if it is down, and notify if that changes anything."""
        before = self.alive(), self.leading
        self._statuses[name] = status if status and status.replica == name else None
        if (self.alive(), self.leading) != before:
            self._changed()

    def _pod_changed(self) -> None:
        """Update the replicas' pods and addresses from the cache, and notify of the change."""
        self._known_pods = {
            pod["metadata"]["name"]: pod for pod in self.pods.everything() if pod["addresses"]
        }
        self.addresses = {
            address for pod in self._known_pods.values() for address in pod["addresses"]
        }
        self._pods_changed.set()
        self._changed()


def _trim(pod: Json) -> Json:
    return trim_pod(pod) | {
        "markedSilent": condition(pod, "Ready").get("reason") == SILENT_REASON,
        "hostIP": (pod.get("status") or {}).get("hostIP", ""),
    }


def _created(pod: Json) -> str:
    return str(pod["metadata"]["creationTimestamp"])
