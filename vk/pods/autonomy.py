"""Keeps pods bound to the node while it is unreachable or not ready, for any length of time."""

from vk import remedies
from vk.copies import marks
from vk.copies.events import Events
from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.queue import WorkQueue
from vk.kube.resources import PODS, Json
from vk.kube.status import deleting, finished
from vk.names import autonomy_user
from vk.node.placement import tolerates

WORKERS = 4

_OUTAGES = [
    {"key": f"node.kubernetes.io/{name}", "effect": "NoExecute"}
    for name in ("not-ready", "unreachable")
]


def without_time_limits(tolerations: list[Json]) -> list[Json]:
    """Tolerations under which a pod stays on a node that is not Ready.

    The first one that matches a taint decides, so existing ones are changed where they stand.
    """
    result = [dict(toleration) for toleration in tolerations]
    for taint in _OUTAGES:
        matching = [toleration for toleration in result if tolerates(toleration, taint)]
        for toleration in matching:
            toleration.pop("tolerationSeconds", None)
        if not matching:
            result.append(taint | {"operator": "Exists"})
    return result


class Autonomy:
    def __init__(self, view: View, events: Events) -> None:
        self._view = view
        self._events = events
        self._queue: WorkQueue[Key] = WorkQueue("autonomy")
        view.pods.listen(self._changed)

    async def run(self) -> None:
        for key in list(self._view.pods.keys()):
            self._queue.add(key)
        await self._queue.run(self._reconcile, WORKERS)

    def _changed(self, _: Json | None, new: Json | None) -> None:
        if new and self._needed(new):
            self._view.enqueue(self._queue, key_of(new))

    def _needed(self, pod: Json) -> list[Json] | None:
        # A pod with no running copy loses nothing by being evicted and scheduled elsewhere.
        if not marks.record_on(pod) or finished(pod) or deleting(pod):
            return None
        if pod["metadata"]["namespace"] not in self._view.peering.namespaces:
            return None
        present = pod["spec"].get("tolerations") or []
        wanted = without_time_limits(present)
        return None if wanted == present else wanted

    async def _reconcile(self, key: Key) -> None:
        pod = self._view.pods.get(key)
        if not pod or not (tolerations := self._needed(pod)):
            return
        # If someone has added a toleration since, the consumer refuses this patch for lacking it.
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "spec": {"tolerations": tolerations}}
        headers = {"Impersonate-User": autonomy_user(self._view.peering.name)}
        try:
            await self._view.consumer.patch(PODS.of(pod), patch, headers=headers)
        except ApiError as error:
            if error.status == 403:
                peering = self._view.peering
                remedy = remedies.repair(peering.name, installed=peering.installed)
                message = f"A long outage would evict this pod, as {error}. {remedy}."
                self._events.warn(pod, "AutonomyRefused", message)
            if error.status != 404:
                raise
