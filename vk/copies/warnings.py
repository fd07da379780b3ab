"""vk's own Warning events on the consumer."""

import logging
import time

from vk.copies import marks
from vk.copies.creation import create_if_absent
from vk.kube.api import Api
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError, KubeError
from vk.kube.queue import WorkQueue
from vk.kube.resources import EVENTS, PODS, Json, Resource, timestamp

log = logging.getLogger(__name__)

MAX_WAITING = 1000  # In one namespace.
MAX_MESSAGE = 1024
MAX_NAME = 200
REPEAT_AFTER = 1800.0  # Events expire after an hour, and a lasting cause must stay visible.
MAX_REMEMBERED = 10_000


class Warnings:
    """Queues Warning events and writes them in the background, without repeats."""

    def __init__(self, consumer: Api, node: str) -> None:
        self._consumer = consumer
        self._node = node
        self._warnings: WorkQueue[Key] = WorkQueue("warnings")
        self._waiting: dict[str, dict[str, Json]] = {}  # By namespace and name.
        self._quiet_until: dict[str, float] = {}

    async def run(self) -> None:
        """Write the queued Warning events, one at a time, until cancelled."""
        await self._warnings.run(self._write_warning, 1)

    def warn(self, obj: Json, reason: str, message: str, resource: Resource = PODS) -> None:
        """Queue a Warning event about `obj`. This never fails or waits.

        The same warning is written at most once in REPEAT_AFTER seconds.
        """
        now = timestamp()
        fields = {"type": "Warning", "reason": reason, "message": message, "count": 1}
        fields |= {"firstTimestamp": now, "lastTimestamp": now}
        event = self._about(obj, resource, [reason, message], fields)
        namespace, name = key_of(event)
        if self._quiet_until.get(name, 0) > time.monotonic():
            return
        if len(waiting := self._waiting.setdefault(namespace, {})) >= MAX_WAITING:
            return
        if len(self._quiet_until) >= MAX_REMEMBERED:
            del self._quiet_until[next(iter(self._quiet_until))]
        self._quiet_until[name] = time.monotonic() + REPEAT_AFTER
        waiting[name] = event
        self._warnings.add((namespace, name))
        log.info("%s %s: %s", resource.kind.lower(), "/".join(key_of(obj)), message)

    async def _write_warning(self, key: Key) -> None:
        waiting = self._waiting.get(key[0], {})
        event = waiting.pop(key[1], None)
        if not waiting:
            self._waiting.pop(key[0], None)
        try:
            if event:
                await self._write(event)
        except KubeError as error:
            self._quiet_until.pop(key[1], None)
            log.debug("cannot record an event: %s", error)

    def _about(self, obj: Json, resource: Resource, identity: object, fields: Json) -> Json:
        """Build an Event about `obj`, with a name derived from `identity`."""
        meta = obj["metadata"]
        # The same cause gets the same name, so a restart repeats nothing.
        name = f"{meta['name'][:MAX_NAME].rstrip('.-')}.{marks.digest([meta['uid'], identity])}"
        subject = {key: meta[key] for key in ("namespace", "name", "uid")}
        return EVENTS.new(
            {"namespace": meta["namespace"], "name": name},
            involvedObject={"apiVersion": resource.api_version, "kind": resource.kind, **subject},
            source={"component": "vk", "host": self._node},
            **fields | {"message": fields["message"][:MAX_MESSAGE]},
        )

    async def _write(self, event: Json) -> None:
        """Create the event, or update its count, time and message if it exists."""
        consumer = self._consumer
        try:
            if not await create_if_absent(consumer, EVENTS, event):
                changes = {key: event[key] for key in ("count", "lastTimestamp", "message")}
                await consumer.patch(EVENTS.of(event), changes)
        except ApiError as error:
            if error.status not in (403, 404, 422):  # Such as a namespace that is being deleted.
                raise
            log.debug("an event was refused: %s", error)
