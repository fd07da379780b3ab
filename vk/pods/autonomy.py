"""Keeps pods bound to the node through an outage. `tolerations.py` has the rules.

NodeRestriction forbids a node to change a pod, so the node impersonates a user of its own for that.
An admission policy holds that user to the tolerations of the node's pods.
"""

import asyncio
import contextlib
import time

import orjson

from vk.copies import marks
from vk.copies.creation import is_refusal
from vk.copies.events import Events
from vk.copies.view import View
from vk.kube.cache import Key
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import PODS, Json
from vk.kube.status import deleting, finished
from vk.peering import remedies
from vk.peering.names import autonomy_user
from vk.pods import anti_affinity, tolerations
from vk.pods.tolerations import Authored

WORKERS = 4
DEFAULTS_FRESH = 60.0  # The defaults change only when an API server restarts with other flags.


class Autonomy:
    """The controller that removes the time limits from offloaded pods' tolerations.

    With `all_pods`, every offloaded pod stays bound, whatever its own tolerations say.
    """

    def __init__(self, view: View, events: Events, *, all_pods: bool) -> None:
        self._view = view
        self._events = events
        self._all_pods = all_pods
        self._headers = {"Impersonate-User": autonomy_user(view.peering.name)}
        self._left_alone: dict[str, list[Json]] = {}  # By UID: tolerations that need no change.
        self._defaults = (0.0, tolerations.USUAL_DEFAULTS)  # With the time until which they hold.
        self._asking = asyncio.Lock()
        self.controller = Controller("autonomy", self._reconcile, view.pods.keys, view, WORKERS)
        self.controller.watch(view.pods, self._pod_changed)
        self.controller.watch(view.copies, self._copy_changed)

    def _pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        if old and marks.replaced(old, new):
            self._left_alone.pop(old["metadata"]["uid"], None)
        if new and self._may_need_change(new):
            yield key

    def _copy_changed(self, _: Key, old: Json | None, new: Json | None) -> Keys:
        """Queue a pod as soon as it has a copy, so that its first status covers the change."""
        if new and not old and all(key := marks.origin(new)):
            yield key

    def _may_need_change(self, pod: Json) -> bool:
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
        pod = self._view.pods.get(key)
        if not pod or not self._may_need_change(pod):
            return
        uid, present = pod["metadata"]["uid"], pod["spec"].get("tolerations", [])
        try:
            if (wanted := await self._wanted(pod, present)) != present:
                await self._patch(pod, wanted)
            elif (now := self._view.pods.get(key)) and not marks.replaced(pod, now):
                self._left_alone[uid] = present
        except ApiError as error:
            if error.status == 404 or key not in self._view.pods:
                return
            if error.status == 403 or "ValidatingAdmissionPolicy" in error.message:
                peering = self._view.peering
                remedy = remedies.repair(peering.name, installed=peering.installed)
                message = f"A long outage would evict this pod, as {error}. {remedy}."
                self._events.warn(pod, "AutonomyRefused", message)
            raise

    async def _wanted(self, pod: Json, present: list[Json]) -> list[Json]:
        """Return the tolerations that the pod should have in place of `present`."""
        if self._all_pods:
            return tolerations.without_time_limits(present)
        view, author = self._view, await self._authored(pod)
        pinned = tolerations.is_pinned(pod["spec"], view.peering.name, view.node_labels)
        if not pinned and not author.node_name:
            return present
        return tolerations.without_default_limits(
            present, await self._default_tolerations(), author
        )

    async def _authored(self, pod: Json) -> Authored:
        """Read from the pod's `managedFields` what its author set, as opposed to admission.

        This reads the raw body, since `Api` leaves `managedFields` out of what it decodes.
        """
        data = await self._view.consumer.read("GET", PODS.of(pod))
        with contextlib.suppress(ValueError):  # Any writer can make them unreadable.
            return tolerations.authored(orjson.loads(data)["metadata"].get("managedFields") or [])
        return Authored()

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
        # If someone has added a toleration since, the consumer refuses this patch for lacking it.
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "spec": {"tolerations": wanted}}
        await self._view.consumer.patch(PODS.of(pod), patch, headers=self._headers)
