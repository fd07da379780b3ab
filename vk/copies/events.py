"""Records events in the consumer: vk's own warnings, and the provider's events about each copy."""

from vk.copies import marks
from vk.copies.view import View
from vk.copies.warnings import MAX_MESSAGE, Warnings
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import EVENTS, PODS, Json, Resource
from vk.peering.network import INIT_CONTAINER

WORKERS = 2  # Few, so that a burst of events does not slow the pods themselves.
COPY_LAG = 2.0  # An event can reach vk this long before the copy that it is about.

_WATCHED = "involvedObject.kind=Pod,reason!=Scheduled"  # Every copy has one, and none is forwarded.
_ABOUT = ("name", "uid", "fieldPath")


class Events(Warnings):
    """Forwards the provider's events about each copy to the copy's pod.

    `controller` does the forwarding. The inherited `run` writes vk's own warnings.
    """

    def __init__(self, view: View) -> None:
        super().__init__(view.consumer, view.peering.name)
        self._view = view
        self._remote_events = view.watches.add(EVENTS, trim_event, fields=_WATCHED, lasting=True)
        self._early: set[Key] = set()  # Events that are waiting for their copy to show.
        self.controller = Controller("events", self._forward, self._warning_keys, view, WORKERS)
        self.controller.watch(self._remote_events, _event_changed)

    def _warning_keys(self) -> Keys:
        """Yield the provider's Warning events. A new leader forwards no other old event."""
        for key in self._remote_events.everything():
            if (event := self._remote_events.get(key)) and event["type"] == "Warning":
                yield key

    async def about(self, copy: Json) -> list[Json]:
        """List the provider's events about the copy. Returns none if vk may not list them."""
        meta = copy["metadata"]
        query = {"fieldSelector": f"involvedObject.uid={meta['uid']}"}
        try:
            return await self._view.provider.items(EVENTS.at(meta["namespace"]), query)
        except ApiError as error:
            if error.status != 403:
                raise
            return []

    async def _forward(self, key: Key) -> None:
        """Record one of the provider's events on the pod whose copy the event is about."""
        remote = self._remote_events.get(key)
        copy = self._view.copies.get((key[0], remote["about"].get("name", ""))) if remote else None
        if remote and not copy and key not in self._early:
            self._early.add(key)
            self.controller.add(key, COPY_LAG)
            return
        self._early.discard(key)
        if not remote or not copy or copy["metadata"]["uid"] != remote["about"].get("uid"):
            return
        pod = self._view.pods.get(marks.origin(copy))
        if pod and marks.is_copy_of(copy, pod):
            await self.repeat(remote, pod, PODS)

    async def repeat(self, remote: Json, obj: Json, resource: Resource) -> None:
        """Record a provider's event, trimmed by `trim_event`, on the consumer's object `obj`."""
        fields = {k: v for k, v in remote.items() if k not in ("metadata", "about")}
        event = self._about(obj, resource, key_of(remote), fields)
        if path := remote["about"].get("fieldPath"):
            event["involvedObject"]["fieldPath"] = path
        await self._write(event)


def _event_changed(key: Key, old: Json | None, new: Json | None) -> Keys:
    """Yield the key of a provider's Event that is worth forwarding to the consumer."""
    if new and is_worth_forwarding(new):
        yield key


def is_worth_forwarding(event: Json) -> bool:
    """Whether the provider's event is worth a write to the consumer.

    The pod has its own scheduler's Scheduled. Created is always followed by Started or a warning,
    and an image that was already there has not been pulled. The pod lacks vk's init container.
    """
    not_pulled = event["reason"] == "Pulled" and "already present on machine" in event["message"]
    routine = not_pulled or event["reason"] in ("Scheduled", "Created")
    added = event.get("about", {}).get("fieldPath") == f"spec.initContainers{{{INIT_CONTAINER}}}"
    return event["type"] != "Normal" or not (routine or added)


def trim_event(event: Json) -> Json:
    """Reduce an event to the fields that vk forwards. `about` is its `involvedObject`."""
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
