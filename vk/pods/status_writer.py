"""Writes pods' statuses to the consumer.

Every write names the version that it was decided on, so a decision made from a stale cache is
refused instead of carried out.
"""

import logging

from vk.copies import marks
from vk.copies.events import Events
from vk.copies.view import View
from vk.kube.api import JSON_PATCH
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json
from vk.kube.status import finished
from vk.peering.layout import annotations_of
from vk.pods import moving, status

log = logging.getLogger(__name__)


class StatusWriter:
    def __init__(self, view: View, events: Events) -> None:
        self._view = view
        self._events = events
        self._replaced: dict[str, tuple[int, str]] = {}  # By UID: the version last written over.
        view.pods.listen(self._pod_changed)

    def is_outdated(self, pod: Json) -> bool:
        """Whether the cache has yet to show the last write to the pod."""
        return self._replaced.get(pod["metadata"]["uid"]) == self._version(pod)

    async def write(self, pod: Json, wanted: Json, pod_ip: str = "") -> bool:
        """Write the status `wanted`, and the annotation with the copy's `pod_ip`, if they differ.

        An overflowed pod also gets its deletion cost. Returns False if the pod has changed or gone
        since it was read.
        """
        meta, version = pod["metadata"], self._version(pod)
        wanted = status.on_host(wanted, self._view.host_ip)
        patch: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version[1]}
        ]
        notes = annotations_of(pod) | moving.deletion_cost(pod)
        if pod_ip:
            notes[marks.POD_IP] = pod_ip
        if notes != annotations_of(pod):
            patch.append({"op": "add", "path": "/metadata/annotations", "value": notes})
        elif status.same(wanted, pod["status"]):
            return True
        try:
            stored = await self._patch(pod, patch, wanted)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return False
        if stored["metadata"]["resourceVersion"] != version[1] and key_of(pod) in self._view.pods:
            self._replaced[meta["uid"]] = version
        if finished(stored) and (reason := wanted.get("reason")) in status.DISRUPTIONS:
            self._events.warn(pod, reason, wanted.get("message", ""))
        return True

    def _version(self, pod: Json) -> tuple[int, str]:
        """Identify the pod's state by the cache's count of lists and the resourceVersion."""
        # After a restore, a new list can bring an old resourceVersion back.
        return self._view.pods.lists, pod["metadata"]["resourceVersion"]

    async def _patch(self, pod: Json, patch: list[Json], wanted: Json) -> Json:
        """Send `patch` with the status. After a 422, send only the status, without newer fields."""

        async def send(steps: list[Json], value: Json) -> Json:
            body = [*steps, {"op": "add", "path": "/status", "value": value}]
            return await self._view.consumer.patch(PODS.of(pod, "status"), body, JSON_PATCH)

        try:
            return await send(patch, wanted)
        except ApiError as error:
            if error.status != 422:
                raise
            log.debug(
                "the consumer refused details of the status of %s/%s: %s", *key_of(pod), error
            )
            return await send(patch[:1], status.without_newer_fields(wanted))

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Forget the last write to a pod that has been deleted or replaced."""
        if old and marks.replaced(old, new):
            self._replaced.pop(old["metadata"]["uid"], None)
