"""Keeps pods bound to the node through an outage. `tolerations.py` has the rules.

NodeRestriction forbids a node to change a pod, so the node impersonates a user of its own for that.
An admission policy holds that user to the tolerations of the node's pods.
"""

import asyncio
import time

from vk.copies import marks
from vk.copies.creation import is_refusal
from vk.copies.events import Events
from vk.copies.view import AUTHORED, View
from vk.kube.cache import Key
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import PODS, Json
from vk.kube.status import deleting, finished
from vk.peering.names import autonomy_user
from vk.pods import anti_affinity, tolerations

# Enough to keep up in a burst. A patch that follows the pod's first status costs a second status.
WORKERS = 8
DEFAULTS_FRESH = 60.0  # The defaults change only when an API server restarts with other flags.
# A new namespace's pods can arrive before its RoleBinding. For this long, a refusal is no fault.
GRANT_LAG = 10.0
GRANT_RETRY = 0.5


class Autonomy:
    """The controller that removes the time limits from offloaded pods' tolerations.

    With --autonomy, every offloaded pod stays bound, whatever its own tolerations say.
    """

    def __init__(self, view: View, events: Events) -> None:
        self._view = view
        self._events = events
        self._headers = {"Impersonate-User": autonomy_user(view.peering.name)}
        self._left_alone: dict[str, list[Json]] = {}  # By UID: tolerations that need no change.
        self._refused_at: dict[str, float] = {}  # By UID: when the patch was first refused.
        self._defaults = (0.0, tolerations.USUAL_DEFAULTS)  # With the time until which they hold.
        self._asking = asyncio.Lock()
        self.controller = Controller("autonomy", self._reconcile, view.pods.keys, view, WORKERS)
        self.controller.watch(view.pods, self._pod_changed)
        self.controller.watch(view.copies, self._copy_changed)
        view.listen(lambda _: self._left_alone.clear())

    def reconsider(self) -> None:
        """Look at every pod again, since the Node's labels may have changed."""
        self._left_alone.clear()
        self.controller.resync()

    def _pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Forget a pod that is gone, and yield the key of one whose tolerations may need change."""
        if old and marks.replaced(old, new):
            self._left_alone.pop(old["metadata"]["uid"], None)
            self._refused_at.pop(old["metadata"]["uid"], None)
        if new and self._may_need_change(new):
            yield key

    def _copy_changed(self, _: Key, old: Json | None, new: Json | None) -> Keys:
        """Queue a pod as soon as it has a copy, so that its first status covers the change."""
        if new and not old and all(key := marks.origin(new)):
            yield key

    def _may_need_change(self, pod: Json) -> bool:
        """Whether the pod is offloaded, active and evictable, and not known to be left as it is."""
        if finished(pod) or deleting(pod):
            return False
        return (
            pod["metadata"]["namespace"] in self._view.peering.namespaces
            and self._left_alone.get(pod["metadata"]["uid"]) != pod["spec"].get("tolerations", [])
            and not tolerations.stays_bound(pod)
            # A pod with no copy loses nothing by being evicted and scheduled elsewhere.
            and bool(marks.record_on(pod) or self._view.cached_copy(pod))
        )

    async def _reconcile(self, key: Key) -> None:
        """Patch the pod's tolerations to outlast an outage. Warn on the pod if that is refused."""
        pod = self._view.pods.get(key)
        if not pod or not self._may_need_change(pod):
            return
        uid, present = pod["metadata"]["uid"], pod["spec"].get("tolerations", [])
        try:
            if (wanted := await self._wanted(pod, present)) != present:
                await self._patch(pod, wanted)
            elif (latest := self._view.pods.get(key)) and not marks.replaced(pod, latest):
                self._left_alone[uid] = present
        except ApiError as error:
            if error.status == 404 or key not in self._view.pods:
                return
            if error.status == 403 or "ValidatingAdmissionPolicy" in error.message:
                now = time.monotonic()
                if now < self._refused_at.setdefault(uid, now) + GRANT_LAG:
                    self.controller.add(key, GRANT_RETRY)
                    return
                message = (
                    f"A long outage would evict this pod, as {error}. vk keeps trying. "
                    f"`vk doctor {self._view.peering.name}` says what is missing."
                )
                self._events.warn(pod, "AutonomyRefused", message)
            raise

    async def _wanted(self, pod: Json, present: list[Json]) -> list[Json]:
        """Return the tolerations that the pod should have in place of `present`."""
        view = self._view
        if view.live.options.autonomy:
            return tolerations.without_time_limits(present)
        named = "nodeName" in pod[AUTHORED]
        if not named and not tolerations.is_pinned(
            pod["spec"], view.peering.name, view.node_labels
        ):
            return present
        return tolerations.without_default_limits(
            present, await self._default_tolerations(), authored="tolerations" in pod[AUTHORED]
        )

    async def _default_tolerations(self) -> list[Json]:
        """Return the tolerations that the consumer gives a pod with none, found by a dry run."""
        async with self._asking:
            until, found = self._defaults
            if time.monotonic() < until:
                return found
            if not (node := self._view.node()):
                raise KubeError("the Node is not registered yet.")
            # A mirror pod is the only kind that a node may create.
            trial = anti_affinity.mirror_pod(self._view.peering, node["metadata"]["uid"], [])
            trial["metadata"]["name"] += "-dry-run"
            del trial["spec"]["tolerations"]
            try:
                path, params = PODS.at(anti_affinity.NAMESPACE), {"dryRun": "All"}
                admitted = await self._view.consumer.create(path, trial, params=params)
                found = admitted["spec"].get("tolerations") or []
            except ApiError as error:
                if not is_refusal(error):
                    raise
            self._defaults = time.monotonic() + DEFAULTS_FRESH, found
            return found

    async def _patch(self, pod: Json, wanted: list[Json]) -> None:
        """Replace the tolerations of the consumer's pod with `wanted`."""
        # If someone has added a toleration since, the consumer refuses this patch for lacking it.
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "spec": {"tolerations": wanted}}
        await self._view.consumer.patch(PODS.of(pod), patch, headers=self._headers)
