"""Finds the consumer's pods at the ends of a connection. Nothing here does I/O."""

import time
from collections.abc import Callable

from vk.gateway.directory import endpoint_name
from vk.kube.cache import Key, key_of
from vk.kube.resources import Json

# A deleted pod's last connection may still be on the link, so its labels are kept a little longer.
DELETED_SECONDS = 10.0
MAX_DELETED = 1000


class Pods:
    """The trimmed pods that `cached` returns, and those that have just left the virtual node."""

    def __init__(self, node: str, cached: Callable[[Key], Json | None]) -> None:
        self._node = node
        self._cached = cached
        self._names: dict[tuple[str, str], str] = {}  # By namespace and `endpoint_name`.
        self._deleted: dict[Key, tuple[float, Json]] = {}  # Each with the time that it is kept to.

    def changed(self, old: Json | None, new: Json | None) -> None:
        """Take note of a change to a pod, if it is on the virtual node."""
        if old and old.get("nodeName") == self._node:
            self._names.pop(_place(old), None)
            if not new:
                self._deleted[key_of(old)] = time.monotonic() + DELETED_SECONDS, old
            if len(self._deleted) > MAX_DELETED:
                del self._deleted[next(iter(self._deleted))]
        if new and new.get("nodeName") == self._node:
            self._names[_place(new)] = new["metadata"]["name"]

    def get(self, key: Key) -> Json | None:
        if found := self._cached(key):
            return found
        until, deleted = self._deleted.get(key, (0.0, None))
        return deleted if time.monotonic() < until else None

    def name_of(self, namespace: str, endpoint: str) -> str:
        """Return the name of the offloaded pod that is this endpoint, or "" if none is."""
        return self._names.get((namespace, endpoint), "")


def _place(pod: Json) -> tuple[str, str]:
    return pod["metadata"]["namespace"], endpoint_name(pod["metadata"]["uid"])
