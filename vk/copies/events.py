"""Events on the consumer: vk's own, and the provider's about each copy."""

import asyncio

from vk.copies import marks
from vk.copies.view import View
from vk.copies.warnings import MAX_MESSAGE, Warnings
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.queue import WorkQueue
from vk.kube.resources import EVENTS, PODS, Json, Resource

WORKERS = 2  # Few, so that a burst of events does not slow the pods themselves.
COPY_LAG = 2.0  # An event can reach vk this long before the copy that it is about.

_ABOUT = ("name", "uid", "fieldPath")


class Events(Warnings):
    def __init__(self, view: View) -> None:
        super().__init__(view.consumer, view.peering.name)
        self._view = view
        self._theirs = view.watches.add(
            EVENTS, trim_event, fields="involvedObject.kind=Pod", lasting=True
        )
        self._theirs.listen(self._changed)
        self._queue: WorkQueue[Key] = WorkQueue("events")
        self._early: set[Key] = set()

    async def run(self) -> None:
        # Of the events from before this replica led, only warnings are still worth forwarding.
        for key in self._theirs.everything():
            if (event := self._theirs.get(key)) and event["type"] == "Warning":
                self._queue.add(key)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._queue.run(self._forward, WORKERS))
            group.create_task(super().run())

    async def about(self, copy: Json) -> list[Json]:
        """The provider's events about the copy as they are now, or none if vk may not list them."""
        meta = copy["metadata"]
        query = {"fieldSelector": f"involvedObject.uid={meta['uid']}"}
        try:
            return await self._view.provider.items(EVENTS.at(meta["namespace"]), query)
        except ApiError as error:
            if error.status != 403:
                raise
            return []

    async def _forward(self, key: Key) -> None:
        theirs = self._theirs.get(key)
        copy = self._view.copies.get((key[0], theirs["about"].get("name", ""))) if theirs else None
        if theirs and not copy and key not in self._early:
            self._early.add(key)
            self._queue.add_after(key, COPY_LAG)
            return
        self._early.discard(key)
        if not theirs or not copy or copy["metadata"]["uid"] != theirs["about"].get("uid"):
            return
        pod = self._view.pods.get(marks.origin(copy))
        if pod and marks.is_copy_of(copy, pod):
            await self.repeat(theirs, pod, PODS)

    async def repeat(self, theirs: Json, obj: Json, resource: Resource) -> None:
        """Record the provider's event, as `trim_event` leaves it, on the consumer's `obj`."""
        fields = {k: v for k, v in theirs.items() if k not in ("metadata", "about")}
        event = self._about(obj, resource, key_of(theirs), fields)
        if path := theirs["about"].get("fieldPath"):
            event["involvedObject"]["fieldPath"] = path
        await self._write(event)

    def _changed(self, _: Json | None, new: Json | None) -> None:
        if new and is_news(new):
            self._view.enqueue(self._queue, key_of(new))


def is_news(event: Json) -> bool:
    """Whether the provider's event is worth a write to the consumer.

    The pod has its own scheduler's Scheduled. Created is always followed by Started or a warning,
    and an image that was already there has not been pulled.
    """
    not_pulled = event["reason"] == "Pulled" and "already present on machine" in event["message"]
    routine = not_pulled or event["reason"] in ("Scheduled", "Created")
    return event["type"] != "Normal" or not routine


def trim_event(event: Json) -> Json:
    meta, series = event["metadata"], event.get("series") or {}
    first = event.get("firstTimestamp") or meta["creationTimestamp"]
    last = series.get("lastObservedTime") or event.get("lastTimestamp") or first
    return {
        "metadata": {key: meta[key] for key in ("namespace", "name", "resourceVersion")},
        "about": {k: v for k, v in event["involvedObject"].items() if k in _ABOUT},
        "type": event.get("type", "Normal"),
        "reason": event.get("reason", ""),
        "message": event.get("message", "")[:MAX_MESSAGE],
        "count": series.get("count") or event.get("count") or 1,
        "firstTimestamp": first,
        "lastTimestamp": last,
    }
