"""Remembers how run-once pods ended, in case the consumer is restored from an older backup."""

import marshal

from vk.copies import marks
from vk.kube.cache import Cache
from vk.kube.resources import Json
from vk.kube.status import finished
from vk.pods.moving import runs_once

MAX_RESULTS = 5000  # At about 1.5 KB each.


class Results:
    """Keeps the final statuses of the last MAX_RESULTS run-once pods, in memory only.

    A status is stored when the finished pod disappears or becomes unfinished again.
    """

    def __init__(self, pods: Cache) -> None:
        self._statuses: dict[str, bytes] = {}  # By UID.
        pods.listen(self._pod_changed)

    def of(self, pod: Json) -> Json | None:
        """Return the final status that the pod once had, or None if none is remembered."""
        packed = self._statuses.get(pod["metadata"]["uid"])
        return marshal.loads(packed) if packed else None

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Remember a finished run-once pod's status when the pod goes, or turns unfinished."""
        if not old or not finished(old) or not runs_once(old) or not marks.record_on(old):
            return
        if not new or marks.replaced(old, new) or not finished(new):
            self._statuses[old["metadata"]["uid"]] = marshal.dumps(old["status"])
            if len(self._statuses) > MAX_RESULTS:
                del self._statuses[next(iter(self._statuses))]
