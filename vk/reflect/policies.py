"""Asks for the NetworkPolicies of each offloaded namespace, and holds pods until theirs are there.

`vk/policies/` has the translation, and the ConfigMap in which vk asks.
"""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from vk.copies import marks
from vk.copies.creation import is_refusal
from vk.copies.marks import Held
from vk.copies.warnings import REPEAT_AFTER
from vk.copies.watches import wait_answered
from vk.errors import brief, listed
from vk.kube.cache import Cache, Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, Json
from vk.kube.status import finished
from vk.peering import remedies
from vk.peering.layout import annotations_of, labels_of
from vk.peering.network import DNS_ANNOTATION
from vk.policies import requests, spec, translate
from vk.policies.overrides import Override
from vk.policies.requests import HELD
from vk.policies.selectors import Constraints, constraints, satisfied
from vk.policies.spec import NETWORK_POLICIES
from vk.reflect import allowances
from vk.reflect.kind import Context, Kind
from vk.reflect.names import add_api_to_hosts
from vk.reflect.policy_peers import Peers, identity

WORKERS = 2
PATIENCE = 3.0  # How long after a change a new pod waits for the agent, before it is held.
POLL = 0.02
RETRY = 1.0  # While a cache is yet to be filled.
RECHECK = 10.0  # For the provider's pod ranges and, with no agent, for edited policies.
BATCH = 0.2  # Namespaces and routed pods change in bursts, and each can matter to any policy.


@dataclass
class _Request:
    """What vk asks for in one of the provider's namespaces."""

    body: Json | None  # That of the ConfigMap, or None if the namespace has no policy.
    # Each policy's name, version and podSelector.
    policies: list[tuple[str, str, Constraints]] = field(default_factory=list)
    scopes: list[spec.Policy] = field(default_factory=list)  # The policies without their rules.
    # The podSelector of each egress policy, and whether that allows DNS.
    egress: list[tuple[Constraints, bool]] = field(default_factory=list)
    since: float = field(default_factory=time.monotonic)
    problem: str = ""  # Why vk could not ask.

    def keeps_from_dns(self, labels: dict[str, str]) -> bool:
        """True if egress policies select a copy with these labels, and none allows it DNS."""
        allowing = [allows for selector, allows in self.egress if satisfied(selector, labels)]
        return bool(allowing) and not any(allowing)


class Policies(Kind):
    """Writes the ConfigMap that tells the provider which NetworkPolicies a namespace needs.

    The controller's keys are the provider's namespaces.
    """

    resources = (CONFIG_MAPS,)
    consumer_resources = (NETWORK_POLICIES, NAMESPACES)
    disposable = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        view = self.view
        self._gateway_dns = context.gateway_dns
        self._node_ranges = context.pod_ranges
        self._pod_ranges: list[str] = []
        self._warn_again_at = 0.0
        self._store = context.stores[CONFIG_MAPS]
        self._name = requests.config_map_name(view.peering)
        self._originals = Cache(view.consumer, NETWORK_POLICIES, trim=_trim_policy)
        self._names: dict[str, set[str]] = {}  # The originals, by namespace.
        self._labels: dict[str, dict[str, str]] = {}  # Of the consumer's namespaces.
        self._requests: dict[str, _Request] = {}  # By provider namespace.
        self._outdated: set[str] = set()  # Of those.
        self._held: dict[str, set[Key]] = {}  # The pods that wait, by provider namespace.
        self.controller = Controller("policies", self._reconcile, self._all_keys, view, WORKERS)
        self._peers = Peers(view)
        self._sources = [self._originals, view.namespaces, self._peers.dns]
        self.controller.watch(self._peers.dns, self._dns_changed, BATCH)
        if self._peers.pods is not None:
            self._sources.append(self._peers.pods)
            self.controller.watch(self._peers.pods, self._routed_pod_changed, BATCH)
        self.controller.watch(self._originals, self._policy_changed)
        self.controller.watch(view.namespaces, self._namespace_changed, BATCH)
        self.controller.watch(self._store.copies, self._config_map_changed)
        view.caches += [each for each in self._sources if each is not view.namespaces]
        view.watches.listen(lambda remote: self.controller.add((remote,)))
        view.listen(self._mapping_changed)
        self._controllers = [self.controller]
        if view.live.options.network and not view.live.options.routed_pod_network:
            self._controllers.append(allowances.controller(view, self._originals, self._stored_in))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for each in self._controllers:
                group.create_task(each.run())

    async def provide(self, pod: Json, copy: Json) -> None:
        """Wait until the policies that select the pod are in force. Raises Held if they are not."""
        if "containers" not in copy["spec"]:
            return  # An ephemeral container joins a pod that already runs.
        await wait_answered(self._sources)
        if unread := next((each for each in self._sources if _is_unknown(each)), None):
            repair = remedies.repair(self.view.peering.name, installed=self.view.peering.installed)
            message = f"vk cannot read {unread}, and so cannot know which policies protect the pod."
            raise Held(HELD, f"{message} If this lasts: {repair}.")
        remote, labels = key_of(copy)[0], labels_of(copy)
        if key_of(pod)[0] not in self._names:
            return
        if not self._follow_ranges():
            raise Held(HELD, "vk has yet to list the provider's nodes, which policies depend on.")
        deadline = self._request(remote).since + PATIENCE
        while lacking := self._not_in_force(remote, labels):
            if time.monotonic() > deadline:
                self._held.setdefault(remote, set()).add(key_of(pod))
                raise Held(HELD, self._why_held(remote, lacking))
            await asyncio.sleep(POLL)
        if found := next(self._overridden(remote, labels), None):
            self._held.setdefault(remote, set()).add(key_of(pod))
            message = f"The pod waits for the NetworkPolicy {listed(found[1])}"
            raise Held(HELD, f"{message}: {_why_overridden(found[0], remote)}")
        if marks.annotation(copy, DNS_ANNOTATION) and self._request(remote).keeps_from_dns(labels):
            gateway = await self._gateway_dns.read()
            if gateway and gateway.settings.api_address:
                add_api_to_hosts(copy, gateway.settings.api_address)

    def _overridden(
        self, remote: str, labels: dict[str, str]
    ) -> Iterator[tuple[Override, list[str]]]:
        """Yield each allowance of the provider's that defeats a copy's policies, and those."""
        for each in requests.overrides_in(self._store.known((remote, self._name))):
            if names := each.cancelled(self._request(remote).scopes, labels):
                yield each, names

    def _warn_of_overrides(self, remote: str) -> None:
        """Warn each policy that the provider's own defeat for a pod that already runs."""
        if not requests.overrides_in(self._store.known((remote, self._name))):
            return
        view, local = self.view, self.view.local.get(remote, "")
        copies = filter(None, map(view.copies.get, view.copies.keys_in(remote)))
        for labels in {frozenset(labels_of(e).items()) for e in copies if not finished(e)}:
            for override, names in self._overridden(remote, dict(labels)):
                why = _why_overridden(override, remote)
                message = f"It does not fully protect its offloaded pods, and new ones wait: {why}"
                for original in filter(None, (self._originals.get((local, n)) for n in names)):
                    self.events.warn(original, "LooserInProvider", message, NETWORK_POLICIES)

    def _follow_ranges(self) -> bool:
        """Take up the provider's pod ranges, and return whether they are known.

        Every request is translated again when they change, and before its warnings expire.
        """
        if (of_nodes := self._node_ranges()) is None:
            return False
        ranges, now = translate.pod_ranges(frozenset(of_nodes)), time.monotonic()
        if ranges != self._pod_ranges or now > self._warn_again_at:
            self._pod_ranges, self._warn_again_at = ranges, now + REPEAT_AFTER
            self._outdated.update(self._requests)
        return True

    def _not_in_force(self, remote: str, labels: dict[str, str]) -> list[str]:
        """Return the names of the policies that select these labels, and are yet to be written."""
        written = requests.in_force(self._store.known((remote, self._name)))
        return sorted(
            {
                name
                for name, version, selector in self._request(remote).policies
                if version not in written and satisfied(selector, labels)
            }
        )

    def _why_held(self, remote: str, lacking: list[str]) -> str:
        stored = self._store.known((remote, self._name))
        cause = self._request(remote).problem or brief(
            annotations_of(stored).get(requests.PROBLEM, "")
        )
        cause = cause or (
            f"the provider's agent has not written it. `vk doctor {self.view.peering.name}` says "
            "whether that runs. A provider whose vk has no agent must be upgraded"
        )
        return f"The pod waits for the NetworkPolicy {listed(lacking)}: {cause.rstrip('.')}."

    def _request(self, remote: str) -> _Request:
        """Return what the provider's namespace should have, translated anew after any change."""
        last = self._requests.get(remote)
        if last and remote not in self._outdated:
            return last
        self._outdated.discard(remote)
        policies = self._translate(self.view.local.get(remote, ""))
        body = requests.content(policies) if policies else None
        if not last or last.body != body:
            listing = [(p.name, requests.version(p), constraints(p.selector)) for p in policies]
            scopes = [spec.Policy(p.name, p.direction, p.selector) for p in policies]
            outward = (each for each in policies if each.direction == "Egress")
            egress = [(constraints(p.selector), translate.grants_dns(p)) for p in outward]
            self._requests[remote] = _Request(body, listing, scopes, egress)
            self.controller.add((remote,))
        return self._requests[remote]

    def _stored_in(self, namespace: str) -> list[Json]:
        """Return the cached NetworkPolicies of one of the consumer's namespaces."""
        keys = ((namespace, name) for name in sorted(self._names.get(namespace, ())))
        return list(filter(None, map(self._originals.get, keys)))

    def _translate(self, namespace: str) -> list[spec.Policy]:
        """Translate the namespace's policies, and warn each whose copy allows less than it does."""
        if not (policies := spec.parse_all(self._stored_in(namespace))):
            return []
        peering, options = self.view.peering, self.view.live.options
        home = peering.remote_namespace if options.network else None
        clusters = translate.Clusters(
            dict(self.view.local),
            self._labels,
            peering.labels,
            self._pod_ranges,
            spec.gateway_peer(home, peering.remote_name) if home else None,
            self._peers.routed_pods(),
            options.pod_ips,
            self._peers.dns_addresses,
        )
        found = translate.Translation()
        if not spec.too_large(policies):
            found = translate.translate(namespace, policies, clusters)
        if not found.policies or not requests.fits(found.policies):
            largest = max(policies, key=spec.size).name
            found = translate.translate(namespace, spec.deny_all(largest), clusters)
            found.doubts[largest] = (
                "The namespace's NetworkPolicies are too large to follow its pods, so all its "
                "offloaded pods are isolated. This is the largest."
            )
        for name, message in found.doubts.items():
            if self.view.leading and (original := self._originals.get((namespace, name))):
                self.events.warn(original, "StricterInProvider", message, NETWORK_POLICIES)
        return found.policies

    async def _reconcile(self, key: tuple[str]) -> None:
        """Write the namespace's ConfigMap. With no agent, write the policies too."""
        (remote,), view = key, self.view
        place = remote, self._name
        if remote not in view.mapped or not self._store.copies.covers(remote):
            self._forget(remote)  # It is looked at again once it is watched.
            return
        is_known = all(each.synced.is_set() for each in self._sources)
        is_needed = remote in view.watches.users and view.mapped[remote] in self._names
        if is_known and not is_needed and not self._store.known(place):
            return
        if not is_known or not self._follow_ranges():
            self.controller.add(key, RETRY)
            return
        request = self._request(remote)
        try:
            view.check_vacated(remote)
            await self._ask(place, request.body)
            request.problem = ""
        except (Held, ApiError) as error:
            if isinstance(error, ApiError) and not is_refusal(error):
                raise
            request.problem = str(error)
        if request.body or request.problem:
            self.controller.add(key, RECHECK)
            self._warn_of_overrides(remote)

    async def _ask(self, place: Key, body: Json | None) -> None:
        """Bring the ConfigMap up to date. Raises Held or KubeError."""
        view = self.view
        if not body and view.peering.remote_namespace and self._store.known(place):
            body = requests.content([])  # The agent would restore a ConfigMap that is deleted.
        if body and self._store.digest(place) != marks.digest(body):
            # An earlier vk takes it for the copy of a ConfigMap that no pod uses, and deletes it.
            origin = {marks.NAMESPACE: view.mapped[place[0]], marks.NAME: self._name}
            await self._store.put(place, body, origin)
        if not view.peering.remote_namespace:
            write = requests.write if body else requests.remove
            await write(view.provider, view.peering, place[0])
        if not body:
            await self._store.remove(place)

    def _all_keys(self) -> Keys:
        return [(remote,) for remote in self.view.watches.watched()]

    def _outdate_all(self) -> Keys:
        """Mark every request as outdated, and return the keys of those that have policies."""
        self._outdated.update(self._requests)
        return [(remote,) for remote, request in self._requests.items() if request.body]

    def _forget(self, remote: str) -> None:
        self._requests.pop(remote, None)
        self._outdated.discard(remote)
        self._held.pop(remote, None)

    def _mapping_changed(self, remotes: set[str]) -> None:
        """Queue the requests that may name one of these namespaces."""
        for remote in remotes:
            self._forget(remote)
        for key in self._outdate_all() if remotes else ():
            self.controller.add(key, BATCH)

    def _policy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Index the consumer's policy, and yield its namespace's counterparts."""
        names = self._names.setdefault(key[0], set())
        (names.add if new else names.discard)(key[1])
        if not names:
            del self._names[key[0]]
        for remote in self.view.remotes(key[0]):
            self._outdated.update(self._requests.keys() & {remote})
            yield (remote,)

    def _namespace_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Note a namespace's labels, and yield the requests that may depend on them."""
        before = self._labels.pop(key[1], None)
        if new:
            self._labels[key[1]] = labels_of(new)
        matters = (
            self._peers.has_routed_pods
            or key[1] in translate.DNS_PLACES
            or self.view.remotes(key[1])
        )
        return self._outdate_all() if matters and before != self._labels.get(key[1]) else ()

    def _dns_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Queue every namespace that has policies, if the DNS pods' addresses have changed."""
        return self._outdate_all() if self._peers.note_dns() else ()

    def _routed_pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Queue every namespace that has policies, if a pod on a real node has changed."""
        return self._outdate_all() if self._peers.note_pod(key, new) else ()

    def _config_map_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Wake the pods held for this ConfigMap, and yield its namespace if it changed."""
        if key[1] == self._name:
            self.view.pods.replay(self._held.pop(key[0], ()))
            is_same = old and new and old["digest"] == new["digest"]
            if not is_same or requests.overrides_in(old) != requests.overrides_in(new):
                yield (key[0],)


def _why_overridden(override: Override, remote: str) -> str:
    return (
        f"the provider's own NetworkPolicy {remote}/{override.policy} allows more "
        f"{override.direction.lower()} than the consumer's do, and no policy can take that back. "
        "Have the provider's admin narrow it, allow the same in the consumer, or keep the pod on a "
        "real node."
    )


def _is_unknown(cache: Cache) -> bool:
    """Whether the cache has never been filled, or has long been forbidden to follow its cluster."""
    return not cache.synced.is_set() or (cache.forbidden and cache.stale)


def _trim_policy(policy: Json) -> Json:
    return identity(policy) | {"spec": policy["spec"]}
