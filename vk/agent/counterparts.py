"""Gives a place to each counterpart that vk asks for, up to the limit, and deletes released ones.

A guest writes the requests, so the agent takes from them only a name's beginning and a state. The
list of places is written with its resourceVersion, so two replicas cannot both give the last place.
vk/peering/dynamic.py describes the lists.
"""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from vk.agent import contents, rules
from vk.agent.grants import Grants
from vk.agent.namespaces import NamespaceWriter
from vk.errors import VkError, listed
from vk.kube import discovery
from vk.kube.backoff import Backoff
from vk.kube.cache import Cache, Key
from vk.kube.controller import Controller, Keys, WorkKey
from vk.kube.resources import CLAIMS, CONFIG_MAPS, NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.node.usage import key_metadata
from vk.peering import dynamic, layout
from vk.peering.dynamic import Counterpart, Listing, State
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import CREATED_LABEL, Peering
from vk.peering.release import Release

log = logging.getLogger(__name__)

WORKERS = 8
FIRST_RECHECK = 0.2
LONGEST_RECHECK = 15.0  # No watch says when a counterpart has become empty.
QUIET_TRIES = 4  # A new right or quota takes a moment to count, which is not worth a note.
_PLACES = ("", "places")


def assign(
    held: Mapping[str, Counterpart], asked: Mapping[str, Counterpart], limit: int
) -> dict[str, Counterpart]:
    """Return the places: all that are `held`, then those `asked` for, in order, up to `limit`."""
    places = dict(held)
    for name, each in asked.items():
        if name in places:
            places[name] = replace(places[name], state=each.state)
        elif not each.is_released and len(places) < limit:
            places[name] = replace(each, ready=False, note="")
    return places


class Counterparts:
    """The controller of the places, under one key, and of each counterpart, under its name."""

    leading = True

    def __init__(self, release: Release, peering: Peering, grants: Grants) -> None:
        self._api = api = release.api
        self._release = release
        self._peering = peering
        self._grants = grants
        self._writer = NamespaceWriter(api, peering, no_release=False)
        self._requests_key = release.namespace, dynamic.requests_name(release.name)
        self._places_key = release.namespace, dynamic.counterparts_name(release.name)
        self._requests = release.cache(CONFIG_MAPS, self._requests_key[1])
        self._stored = release.cache(CONFIG_MAPS, self._places_key[1])
        selector = f"{peering.selector},{dynamic.COUNTERPART_LABEL}=true"
        self._namespaces = Cache(api, NAMESPACES, labels=selector, trim=_trim)
        self._places: dict[str, Counterpart] = {}  # As last seen.
        self._at_work: set[str] = set()  # Each keeps its place, as it may be about to be created.
        self._outcomes: dict[str, tuple[bool, str]] = {}  # `ready` and `note`, yet to be written.
        self._rechecks: dict[str, tuple[Backoff, int]] = {}  # Each with its number of tries.
        self._controller = Controller("counterparts", self._reconcile, self._keys, self, WORKERS)
        self._controller.watch(self._requests, lambda *_: [_PLACES])
        self._controller.watch(self._stored, self._places_changed)
        self._controller.watch(self._namespaces, lambda key, *_: [_PLACES, key[1:]])
        grants.notify(self._controller, lambda name: name in self._places)
        release.live.listen(self._controller.resync)

    async def run(self) -> None:
        """Keep the counterparts until cancelled. Call it only while the release has the flag."""
        caches = (self._requests, self._stored, self._namespaces)
        async with asyncio.TaskGroup() as group:
            for cache in caches:
                cache.synced.clear()
                group.create_task(cache.run())
            for cache in caches:
                await cache.synced.wait()
            await self._grants.synced()
            await self._controller.run()

    def _keys(self) -> Keys:
        return [_PLACES, *((name,) for name in self._places)]

    def _places_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Take the stored places, and yield the key of each that is new or has a new state."""
        before, self._places = self._places, self._entries(new)
        for name in before.keys() - self._places.keys():
            self._rechecks.pop(name, None)
        yield _PLACES
        for name, each in self._places.items():
            if name not in before or before[name].state != each.state:
                self._rechecks.pop(name, None)
                yield (name,)

    def _entries(self, config_map: Json | None) -> dict[str, Counterpart]:
        return dynamic.genuine(self._peering, (dynamic.read(config_map) or Listing()).counterparts)

    async def _reconcile(self, key: WorkKey) -> None:
        if key == _PLACES:
            await self._write_places()
        elif place := self._places.get(key[0]):
            self._at_work.add(place.name)
            try:
                await self._reconcile_counterpart(place)
            finally:
                self._at_work.discard(place.name)

    async def _write_places(self) -> None:
        """Free the places of the counterparts that are gone, and give them to those that wait."""
        stored = await self._api.find(CONFIG_MAPS.at(*self._places_key))
        requests = dynamic.read(self._requests.get(self._requests_key)) or Listing()
        asked = dynamic.genuine(self._peering, requests.counterparts)
        existing = dynamic.genuine(self._peering, _described(self._namespaces.values()))
        held = self._entries(stored)
        held |= {name: each for name, each in existing.items() if name not in held}
        for name in held.keys() - existing.keys():
            is_wanted = name in self._at_work or (name in asked and not asked[name].is_released)
            if not is_wanted and not await self._find(name) and name not in self._at_work:
                self._places.pop(name, None)  # So that no worker starts on it meanwhile.
                del held[name]
                self._grants.forget(name)
        limit = self._release.live.options.dynamic_namespaces
        places, outcomes = assign(held, asked, min(limit, requests.limit)), dict(self._outcomes)
        for name in places.keys() & outcomes.keys():
            places[name] = replace(places[name], ready=outcomes[name][0], note=outcomes[name][1])
        if (listing := Listing(limit, tuple(places.values()))) != dynamic.read(stored):
            meta = dict(zip(("namespace", "name"), self._places_key, strict=True))
            meta |= key_metadata(stored) if stored else {}
            labels = {"labels": layout.APP_LABELS | self._peering.labels}
            new = dynamic.config_map(meta | labels, listing)
            await self._api.apply(CONFIG_MAPS.of(new), new)
        self._outcomes = dict(self._outcomes.items() - outcomes.items())

    async def _find(self, name: str) -> Json | None:
        """Read the namespace from the provider. Returns None unless it is a counterpart."""
        found = await self._api.find(NAMESPACES.named(name))
        return found if found and rules.is_counterpart(found, self._peering) else None

    async def _reconcile_counterpart(self, place: Counterpart) -> None:
        """Set up or delete one counterpart, note the outcome, and look again if it is not final."""
        name, ready = place.name, place.ready
        try:
            ready, note = await (self._remove(place) if place.is_released else self._serve(place))
        except VkError as error:
            note = str(error).rstrip(".")
        if note:
            backoff, tries = self._rechecks.get(name, (Backoff(FIRST_RECHECK, LONGEST_RECHECK), 0))
            self._rechecks[name] = backoff, tries + 1
            self._controller.add((name,), backoff.next())
            if tries == QUIET_TRIES:
                log.warning("the counterpart %s: %s", name, note)
            note = note[: dynamic.MAX_NOTE] if tries >= QUIET_TRIES else ""
        else:
            self._rechecks.pop(name, None)
        self._outcomes[name] = ready, note
        self._controller.add(_PLACES)

    async def _serve(self, place: Counterpart) -> tuple[bool, str]:
        """Make the counterpart ready for pods. Returns whether it is, and if not, why."""
        name, options = place.name, self._release.live.options
        found = await self._api.find(NAMESPACES.named(name))
        if found and not rules.is_counterpart(found, self._peering):
            await self._grants.withdraw(name)
            return False, f"the provider has a namespace {name} that is not this peering's"
        terms = options.invitation
        problem = await self._writer.write(name, found, options.pod_security, terms, place)
        if problem:
            return False, problem.message
        if problem := await self._grants.grant(name, terms):
            # While new terms come into force, its pods go on using it.
            return place.ready and found is not None, problem.message
        return True, ""

    async def _remove(self, place: Counterpart) -> tuple[bool, str]:
        """Delete a released counterpart if it is empty. Returns `ready`, and why it stays."""
        name = place.name
        if not (found := await self._find(name)):
            await self._grants.withdraw(name)
            return False, ""
        if deleting(found):
            return False, ""
        if CREATED_LABEL not in labels_of(found):  # An admin takes it off to keep a namespace.
            return (await self._serve(place))[0], f"it lacks the label {CREATED_LABEL}"
        await self._grants.let_agent_list(name)
        if not (left := await self._left_in(place)):
            # With its rights gone, vk can add nothing between the last look and the deletion.
            await self._grants.withdraw(name)
            asked = self._entries(await self._api.find(CONFIG_MAPS.at(*self._requests_key)))
            if name not in asked or asked[name].state != place.state:
                return (await self._serve(place))[0], "vk no longer asks for its deletion"
            left = await self._left_in(place)
        if left:
            return (await self._serve(place))[0], f"it holds {listed(left)}"
        log.info("deleting the provider's namespace %s, as %s has left it", name, place.namespace)
        await self._api.delete(NAMESPACES.of(found), uid=found["metadata"]["uid"])
        return False, ""

    async def _left_in(self, place: Counterpart) -> list[str]:
        """Name what keeps a released counterpart from being deleted.

        That is any pod or claim and, if only the label was taken off, whatever vk did not make.
        """
        found = await contents.of(self._api, place.name, (PODS, CLAIMS))
        if found or place.state is State.DELETED:
            return [f"{kind.kind} {obj['metadata']['name']}" for kind, obj in found]
        kinds = await discovery.namespaced_resources(self._api)
        found = await contents.of(self._api, place.name, kinds)
        return contents.must_stay(found, self._peering.owns, [CLAIMS])


def _trim(namespace: Json) -> Json:
    """Keep of a counterpart only what it stands for."""
    origin = annotations_of(namespace).get(rules.COUNTERPART_OF, "")
    return {"metadata": key_metadata(namespace), "origin": origin}


def _described(namespaces: Iterable[Json]) -> Iterable[Counterpart]:
    """Yield an entry for each counterpart, in a state that neither serves nor deletes it."""
    for each in namespaces:
        local, _, uid = each["origin"].partition("/")
        yield Counterpart(each["metadata"]["name"], local, uid, State.VOLUMES_LEFT, ready=True)
