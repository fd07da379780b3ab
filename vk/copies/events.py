"""Events on the consumer: vk's own, and the provider's about each copy."""

import asyncio
import logging
import time

from vk.copies import marks
from vk.copies.creation import create_if_absent
from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError, KubeError
from vk.kube.queue import WorkQueue
from vk.kube.resources import EVENTS, PODS, Json, Resource, timestamp

log = logging.getLogger(__name__)

WORKERS = 2  # Few, so that a burst of events does not slow the pods themselves.
MAX_WAITING = 1000  # In one namespace.
MAX_MESSAGE = 1024
MAX_NAME = 200
REPEAT_AFTER = 1800.0  # Events expire after an hour, and a lasting cause must stay visible.
MAX_REMEMBERED = 10_000
COPY_LAG = 2.0  # An event can reach vk this long before the copy that it is about.

_ABOUT = ("name", "uid", "fieldPath")


class Events:
    def __init__(self, view: View) -> None:
        self._view = view
        self._theirs = view.watches.add(
            EVENTS, _trim, fields="involvedObject.kind=Pod", lasting=True
        )
        self._theirs.listen(self._changed)
        self._queue: WorkQueue[Key] = WorkQueue("events")
        self._early: set[Key] = set()
        self._warnings: WorkQueue[Key] = WorkQueue("warnings")
        self._waiting: dict[str, dict[str, Json]] = {}  # vk's own, by namespace and name.
        self._said: dict[str, float] = {}

    async def run(self) -> None:
        # Of the events from before this replica led, only warnings are still worth forwarding.
        for key in self._theirs.everything():
            if (event := self._theirs.get(key)) and event["type"] == "Warning":
                self._queue.add(key)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._queue.run(self._forward, WORKERS))
            group.create_task(self._warnings.run(self._write_warning, 1))

    def warn(self, obj: Json, reason: str, message: str, resource: Resource = PODS) -> None:
        """Record a Warning event, once however often this is called. It never fails or waits."""
        now = timestamp()
        fields = {"type": "Warning", "reason": reason, "message": message, "count": 1}
        fields |= {"firstTimestamp": now, "lastTimestamp": now}
        event = self._about(obj, resource, [reason, message], fields)
        namespace, name = key_of(event)
        if self._said.get(name, 0) > time.monotonic():
            return
        if len(waiting := self._waiting.setdefault(namespace, {})) >= MAX_WAITING:
            return
        if len(self._said) >= MAX_REMEMBERED:
            del self._said[next(iter(self._said))]
        self._said[name] = time.monotonic() + REPEAT_AFTER
        waiting[name] = event
        self._warnings.add((namespace, name))
        log.info("%s %s: %s", resource.kind.lower(), "/".join(key_of(obj)), message)

    def saw_container_stopped(self, copy: Json) -> bool:
        """Whether the provider's kubelet says that it stopped one of the copy's main containers."""
        remote, name = key_of(copy)
        keys = (key for key in self._theirs.keys_in(remote) if key[1].startswith(name[:MAX_NAME]))
        return any(
            event["about"].get("uid") == copy["metadata"]["uid"]
            and event["about"].get("fieldPath", "").startswith("spec.containers")
            and event["message"].startswith("Stopping container")
            for event in filter(None, map(self._theirs.get, keys))
        )

    async def _write_warning(self, key: Key) -> None:
        waiting = self._waiting.get(key[0], {})
        event = waiting.pop(key[1], None)
        if not waiting:
            self._waiting.pop(key[0], None)
        try:
            if event:
                await self._write(event)
        except KubeError as error:
            self._said.pop(key[1], None)
            log.debug("cannot record an event: %s", error)

    def _about(self, obj: Json, resource: Resource, identity: object, fields: Json) -> Json:
        meta = obj["metadata"]
        # The same cause gets the same name, so a restart repeats nothing.
        name = f"{meta['name'][:MAX_NAME].rstrip('.-')}.{marks.digest([meta['uid'], identity])}"
        subject = {key: meta[key] for key in ("namespace", "name", "uid")}
        return EVENTS.new(
            {"namespace": meta["namespace"], "name": name},
            involvedObject={"apiVersion": resource.api_version, "kind": resource.kind, **subject},
            source={"component": "vk", "host": self._view.peering.name},
            **fields | {"message": fields["message"][:MAX_MESSAGE]},
        )

    async def _write(self, event: Json) -> None:
        consumer = self._view.consumer
        try:
            if not await create_if_absent(consumer, EVENTS, event):
                news = {key: event[key] for key in ("count", "lastTimestamp", "message")}
                await consumer.patch(EVENTS.of(event), news)
        except ApiError as error:
            if error.status not in (403, 404, 422):  # Such as a namespace that is being deleted.
                raise
            log.debug("an event was refused: %s", error)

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
            fields = {k: v for k, v in theirs.items() if k not in ("metadata", "about")}
            event = self._about(pod, PODS, key, fields)
            if path := theirs["about"].get("fieldPath"):
                event["involvedObject"]["fieldPath"] = path
            await self._write(event)

    def _changed(self, _: Json | None, new: Json | None) -> None:
        # The pod already has a Scheduled event, from the consumer's scheduler.
        if new and new["reason"] != "Scheduled":
            self._view.enqueue(self._queue, key_of(new))


def _trim(event: Json) -> Json:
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
