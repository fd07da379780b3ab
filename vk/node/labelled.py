"""Follows the consumer's labelled namespaces, and asks the provider's agent for their counterparts.

The consumer alone decides which namespaces are offloaded. Of the agent's list, vk takes only which
counterparts exist and are ready. vk/peering/dynamic.py describes the lists.
"""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec.structs import replace

from vk.errors import brief, listed
from vk.kube.api import Api
from vk.kube.cache import Cache, Key
from vk.kube.controller import Controller, Keys, WorkKey
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, RUNTIME_CLASSES, Json, Resource
from vk.kube.status import deleting
from vk.peering import dynamic, layout, remedies
from vk.peering.conditions import Conditions, Type
from vk.peering.dynamic import Counterpart, Listing, State
from vk.peering.layout import full_name, labels_of
from vk.peering.live import LiveOptions
from vk.peering.names import PEERING_LABEL, Peering
from vk.peering.release import Release

_KEY = ("", "labelled")
RECHECK = 1.0  # While a counterpart is being left, or a right is missing. It costs no request.
REPEAT = 600.0  # For the events, which expire.
# Helm writes the options before the rights, and `vk peer` may change the provider's release last.
PATIENCE = 60.0


class Work(Protocol):
    """The node's pods and volumes, and the consumer's namespaces."""

    namespaces: Cache

    async def listed(self) -> None:
        """Wait until the consumer's pods and volumes are known."""

    def has_pods_in(self, remote: str, namespace: str) -> bool:
        """Whether a pod of the consumer's `namespace` has its copy in the provider's `remote`."""

    def has_volumes_in(self, remote: str) -> bool:
        """Whether a PersistentVolume has its data in the provider's namespace."""

    def warn(self, obj: Json, reason: str, message: str, resource: Resource) -> None:
        """Record a Warning event."""


def state_of(namespace: Json | None, uid: str, *, has_pods: bool, has_volumes: bool) -> State:
    """Return the state of a counterpart that no label asks for any more.

    `namespace` is what the consumer now has under that name, and `uid` the one that was labelled.
    """
    if namespace is None or namespace["metadata"]["uid"] != uid:
        return State.VOLUMES_LEFT if has_volumes else State.DELETED
    if has_pods or has_volumes:
        return State.DRAINING
    return State.DELETED if deleting(namespace) else State.UNLABELLED


class LabelledNamespaces:
    """The controller of the labelled namespaces. It has one key, and only the leader runs it.

    Without --dynamic-namespaces, it only says on each such namespace that the label does nothing.
    """

    leading = True

    def __init__(
        self,
        consumer: Api,
        provider: Api,
        peering: Peering,
        live: LiveOptions,
        conditions: Conditions,
        release: Release | None,
        work: Work,
    ) -> None:
        self._consumer = consumer
        self._provider = provider
        self._peering = peering
        self._live = live
        self._conditions = conditions
        self._release = release
        self._work = work
        self._label = dynamic.label(peering.name)
        self._labelled: set[Key] = set()
        self._gone: set[str] = set()  # Counterparts whose namespace a live read did not find.
        self._failing_since: float | None = None
        self._namespaces = work.namespaces
        self._classes = Cache(consumer, RUNTIME_CLASSES, labels=PEERING_LABEL)
        self._requests = self._in_provider(dynamic.requests_name)
        self._places = self._in_provider(dynamic.counterparts_name)
        self._controller = Controller("labelled", self._reconcile, lambda: [_KEY], self, 1)
        self._controller.watch(self._namespaces, self._namespace_changed)
        for cache in (self._classes, self._requests, self._places):
            self._controller.watch(cache, lambda *_: [_KEY])
        live.listen(self._controller.resync)

    def _in_provider(self, name_of: Callable[[str], str]) -> Cache:
        """Return a cache of a ConfigMap that vk may read only if the provider has the flag too."""
        home, name = self._peering.remote_namespace, name_of(self._peering.remote_name)
        named = f"metadata.name={name}"
        return Cache(self._provider, CONFIG_MAPS, home, fields=named, optional=True)

    def _namespace_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Track which namespaces have the label, and yield the key if this one has or had it."""
        (self._labelled.add if self._label in labels_of(new) else self._labelled.discard)(key)
        if self._label in labels_of(old) | labels_of(new):
            yield _KEY

    async def run(self) -> None:
        """Keep the lists and the events until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._live.while_dynamic(self._watch))
            await self._work.listed()
            await self._controller.run()

    async def _watch(self) -> None:
        """Run the caches that only --dynamic-namespaces needs."""
        async with asyncio.TaskGroup() as group:
            for cache in (self._classes, self._requests, self._places):
                cache.synced.clear()
                group.create_task(cache.run())

    async def _reconcile(self, key: WorkKey) -> None:
        """Bring both of vk's lists up to date, and report DynamicNamespacesReady."""
        self._controller.add(key, REPEAT)
        if not (self._release and self._live.options.dynamic_namespaces):
            self._conditions.remove(Type.DYNAMIC)
            self._warn_of_no_flag()
            return
        try:
            settled = await self._sync(self._release)
        except ApiError as error:
            repair = remedies.repair(self._peering.name, installed=True)
            problem = f"vk cannot list the labelled namespaces in a ConfigMap: {error}"
            self._fail("Refused", problem.rstrip("."), f"{repair}.")
            raise
        if not settled:
            self._controller.add(key, RECHECK)

    def _warn_of_no_flag(self) -> None:
        flag = "--dynamic-namespaces N"
        if self._release:
            how = remedies.add_flags(self._peering.name, flag, "dynamicNamespaces", installed=True)
        else:
            how = "`vk run` cannot have it, so install the peering with `vk peer`"
        for namespace in self._with_label():
            message = f"The label {self._label} does nothing, as the peering lacks {flag}. {how}."
            self._warn(namespace, "DynamicNamespacesOff", message)

    async def _sync(self, release: Release) -> bool:
        """Write the lists. Returns False if something may change that no watch would announce."""
        caches = (self._namespaces, self._classes, self._requests, self._places)
        if any(cache.forbidden or not cache.synced.is_set() for cache in caches):
            self._report_unlisted()
            for cache in caches:
                cache.retry_if_forbidden()
            return False
        places = dynamic.read(next(self._places.values(), None))
        counterparts = await self._counterparts(places or Listing())
        asked = self._live.options.dynamic_namespaces
        limit = min(asked, places.limit) if places else asked
        # The consumer's list comes first, so that vk has left a counterpart before it can go.
        await release.publish_counterparts(Listing(limit, counterparts))
        requests = Listing(asked, tuple(replace(e, ready=False, note="") for e in counterparts))
        if requests != dynamic.read(next(self._requests.values(), None)):
            new = dynamic.requests_config_map(self._peering, requests)
            await self._provider.apply(CONFIG_MAPS.of(new), new)
        if faults := [each for each in counterparts if each.note and not each.is_released]:
            self._report_faults(faults, places or Listing())
        else:
            self._report_ok()
        return not faults and all(each.state is State.LABELLED for each in counterparts)

    async def _counterparts(self, places: Listing) -> tuple[Counterpart, ...]:
        """Return each counterpart that exists, is in use or is wanted, the longest known first."""
        named = dataclasses.replace(self._peering, namespaces=self._live.named)
        placed = dynamic.genuine(named, places.counterparts)
        own = dynamic.genuine(named, self._live.counterparts.counterparts)
        wanted = dynamic.genuine(named, self._wanted())
        full = len(placed) >= (limit := min(self._live.options.dynamic_namespaces, places.limit))
        found = []
        for name, each in (own | placed | wanted).items():
            state = State.LABELLED if name in wanted else await self._state(each)
            each = replace(each, state=state, ready=False, note="")
            if name in placed:
                each = replace(each, ready=placed[name].ready, note=placed[name].note)
            # A provider that has lost its list for a moment must not take pods' Services away.
            if each.is_served and name in own and own[name].is_served and own[name].ready:
                each = replace(each, ready=True)
            if name not in placed and name in wanted and full and limit:
                each = replace(each, note=f"all {limit} places of --dynamic-namespaces are taken")
            if name in placed or not each.is_released:
                found.append(each)
        self._gone &= {each.name for each in found}
        return tuple(found[: dynamic.MAX_LISTED])

    def _with_label(self) -> list[Json]:
        """Return the namespaces that have the label and are not being deleted, oldest first."""
        found = (e for e in map(self._namespaces.get, self._labelled) if e and not deleting(e))
        return sorted(found, key=lambda e: (e["metadata"]["creationTimestamp"], full_name(e)))

    def _wanted(self) -> Iterator[Counterpart]:
        """Yield a counterpart for each namespace that its label offloads, and warn of the rest."""
        homes = set(map(layout.release_namespace_of, self._classes.values()))
        homes.add(self._release.namespace if self._release else None)
        for namespace in self._with_label():
            local, uid = full_name(namespace), namespace["metadata"]["uid"]
            if why := dynamic.refusal(namespace, self._peering.name, homes):
                message = f"The label {self._label} does not offload this namespace: {why}."
                self._warn(namespace, "LabelIgnored", message)
            elif local not in self._live.named:
                name = dynamic.counterpart_name(self._peering, local, uid)
                yield Counterpart(name, local, uid, State.LABELLED)

    async def _state(self, each: Counterpart) -> State:
        """Return the state of a counterpart that is not wanted. Only a live read proves absence."""
        namespace = self._namespaces.get(("", each.namespace))
        if not (
            (namespace and namespace["metadata"]["uid"] == each.uid) or each.name in self._gone
        ):
            namespace = await self._consumer.find(NAMESPACES.named(each.namespace))
            if not namespace or namespace["metadata"]["uid"] != each.uid:
                self._gone.add(each.name)
        has_pods = self._work.has_pods_in(each.name, each.namespace)
        has_volumes = self._work.has_volumes_in(each.name)
        return state_of(namespace, each.uid, has_pods=has_pods, has_volumes=has_volumes)

    def _report_unlisted(self) -> None:
        """Report which right or which list vk is waiting for."""
        if self._places.forbidden or self._requests.forbidden:
            problem = "the provider allows no labelled namespaces"
            remedy = (
                "Have its admin add --dynamic-namespaces N to `vk invite`, or set "
                "dynamicNamespaces in the provider's release."
            )
            if self._fail("NotGranted", problem, remedy):
                for namespace in self._with_label():
                    message = f"New pods wait for the node, as {problem}. {remedy}"
                    self._warn(namespace, "DynamicNamespacesOff", message)
        else:
            remedy = f"{remedies.repair(self._peering.name, installed=True)}."
            self._fail("NotListed", "vk has yet to list the labelled namespaces", remedy)

    def _report_faults(self, faults: list[Counterpart], places: Listing) -> None:
        """Tell each namespace why it waits. To wait for a place is no fault of the peering."""
        for each in faults:
            if each.is_served and (namespace := self._namespaces.get(("", each.namespace))):
                message = f"New pods wait for the node {self._peering.name}, as {each.note}."
                self._warn(namespace, "NamespaceWaiting", message)
        placed = places.by_name()
        if broken := [each for each in faults if each.name in placed]:
            names = listed(each.namespace for each in broken)
            problem = brief(f"the provider is not ready for {names}: {broken[0].note}")
            self._fail("CounterpartNotReady", problem, "Its admin finds more in the agent's log.")
        else:
            self._report_ok()

    def _report_ok(self) -> None:
        self._failing_since = None
        self._conditions.ok(Type.DYNAMIC)

    def _fail(self, reason: str, message: str, remedy: str) -> bool:
        """Report a fault, at first as one that may pass. Returns whether it has lasted."""
        self._failing_since = self._failing_since or time.monotonic()
        lasted = time.monotonic() - self._failing_since > PATIENCE
        report = self._conditions.failed if lasted else self._conditions.waiting
        report(Type.DYNAMIC, reason, message, remedy)
        return lasted

    def _warn(self, namespace: Json, reason: str, message: str) -> None:
        """Record an event about the namespace, inside it, where its users can read it."""
        inside = {"metadata": namespace["metadata"] | {"namespace": full_name(namespace)}}
        self._work.warn(inside, reason, message, NAMESPACES)
