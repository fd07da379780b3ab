"""What `vk run` sets up for itself when a person starts it with two admin kubeconfigs."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass

from vk.errors import VkError
from vk.identity import state
from vk.identity.folders import fingerprint
from vk.identity.state import State
from vk.identity.store import Store
from vk.install import (
    checks,
    enrol,
    finalizers,
    gaps,
    granting,
    grants,
    namespaces,
    preflight,
    waiting,
)
from vk.install.gaps import Gap
from vk.install.granting import Scope
from vk.kube import cluster
from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import KubeError
from vk.kube.resources import NODES, Json
from vk.kube.status import deleting
from vk.layout import labels_of
from vk.names import Peering
from vk.node.placement import Placement

log = logging.getLogger(__name__)

# A restart looks for gaps for this long, and not at all in a provider that is slow to answer.
INSPECTION_TIMEOUT = 15.0

_ADMIN_RULES = [
    *enrol.RULES,
    grants.rule("get", "nodes namespaces"),
    grants.rule("get patch", "runtimeclasses", "node.k8s.io"),
    grants.rule(
        "patch", "clusterroles clusterrolebindings roles rolebindings", "rbac.authorization.k8s.io"
    ),
]
_REMOTE_RULES = [*grants.PROVIDER_CLUSTER_RULES, grants.rule("get", "namespaces")]


@dataclass(frozen=True)
class Wish:
    name: str
    scope: Scope
    pod_security: str | None
    server: str | None
    certificate_lifetime: int
    placement: Placement
    states_capacity: bool
    doubt: str | None = None  # Why the consumer may not be the cluster that the user means.


async def prepare(
    wish: Wish, store: Store, admin: ClusterAccess | VkError, provider: ClusterAccess
) -> None:
    """Enrol, or mend an enrolment on the same terms. `admin` may be why there is none."""
    stored = await state.load(store, wish.name)
    terms: Json = {
        "namespaces": dict(wish.scope.namespaces),
        "autonomy": wish.scope.autonomy,
        "approve_serving": wish.scope.approve_serving,
        "pod_security": wish.pod_security,
        "server": wish.server,
    }
    if isinstance(admin, VkError):
        if stored is None:
            raise admin
        if any(stored.record.terms.get(key, value) != value for key, value in terms.items()):
            raise VkError(f"changed options need a new enrolment, but there is {admin}")
        async with Api(provider) as remote:
            for gap in await _inspect(wish, stored, remote):
                log.warning(
                    "%s. To mend that, start vk once with an admin's --kubeconfig", gap.text
                )
        return
    terms |= {"consumer": fingerprint(admin), "provider": fingerprint(provider)}
    async with Api(admin) as admin_api, Api(provider) as remote:
        if stored is None or stored.record.terms != terms:
            await _set_up(wish, store, admin_api, remote, terms, enrolled=stored is not None)
        elif found := await _inspect(wish, stored, remote):
            what = "; ".join(gap.text for gap in found)
            essential = any(gap.essential for gap in found)
            try:
                if essential:
                    await _set_up(wish, store, admin_api, remote, terms, enrolled=True)
                else:
                    await _mend(wish, stored, found, admin_api, remote)
                log.info("mended: %s", what)
            except VkError as error:
                if essential:
                    raise
                log.warning("%s. vk starts all the same, but cannot mend that: %s", what, error)


async def _inspect(wish: Wish, stored: State, remote: Api) -> list[Gap]:
    """Only what a cluster says is gone counts. The daemon waits for one that does not answer."""
    name, scope = wish.name, wish.scope
    found: list[Gap] = []

    async def consumer() -> None:
        async with _briefly(), Api(stored.access()) as api:
            node = await api.find(NODES.named(name), timeout=cluster.REACH_TIMEOUT)
            await finalizers.withdraw_request(api, node)
            if preflight.offloaded(node) not in ({}, scope.namespaces):
                found.append(
                    Gap("consumer", "the node last ran with another --offload", essential=True)
                )
            flags = {"autonomy": scope.autonomy, "approve_serving": scope.approve_serving}
            found.extend(await gaps.in_consumer(api, name, scope.namespaces, **flags))

    async def provider() -> None:
        async with _briefly():
            await cluster.version(remote, PROBE_TIMEOUT)
            _warn(await _provider_warnings(wish, remote, enrolled=True))
            peering = Peering(name, stored.record.consumer_id, scope.namespaces)
            found.extend(await gaps.in_provider(remote, peering))

    await asyncio.gather(consumer(), provider())
    return found


@contextlib.asynccontextmanager
async def _briefly() -> AsyncIterator[None]:
    with contextlib.suppress(KubeError, TimeoutError):
        async with asyncio.timeout(INSPECTION_TIMEOUT):
            yield


async def _mend(wish: Wish, stored: State, found: list[Gap], admin: Api, remote: Api) -> None:
    """Needs the provider only for a gap that is there."""
    name = wish.name
    await cluster.reach(admin)
    await checks.rights(admin, _ADMIN_RULES)
    runtime_class = await preflight.own_runtime_class(admin, name)
    _refuse_helms(runtime_class)
    old = await granting.in_force(admin, name, wish.scope.namespaces)
    _warn(await _check_change(admin, name, old, wish.scope, only_removals=True))
    await granting.grant(admin, name, wish.scope, runtime_class)
    peering = Peering(name, stored.record.consumer_id, wish.scope.namespaces)
    if any(gap.role == "provider" for gap in found):
        await namespaces.ensure(remote, peering, wish.pod_security)


async def _set_up(
    wish: Wish, store: Store, admin: Api, remote: Api, terms: Json, *, enrolled: bool
) -> None:
    name, scope, mapped = wish.name, wish.scope, wish.scope.namespaces
    if wish.doubt and not enrolled:
        raise VkError(wish.doubt)
    clusters = await preflight.identify(name, admin, remote, _ADMIN_RULES, _REMOTE_RULES)
    consumer, provider, before = clusters.consumer, clusters.provider, clusters.offloaded
    await checks.rights_in_each(remote, grants.PROVIDER_NEEDED_RULES, mapped.values())
    record = await enrol.check_store(store, name, consumer.consumer_id)
    _refuse_helms(clusters.runtime_class)
    warnings = await preflight.check_consumer(consumer, mapped, before, autonomy=scope.autonomy)
    present = await preflight.check_provider(provider, mapped)
    if any(each is None or deleting(each) for each in present.values()):
        await checks.rights(remote, [grants.rule("create patch", "namespaces")])
    warnings += await _provider_warnings(wish, remote, enrolled=enrolled)
    old = await granting.in_force(admin, name, before)
    same = record is not None and record.terms == terms
    warnings += await _check_change(admin, name, old, scope, only_removals=same)
    await store.write({})  # Fail here, before anything has changed, if it cannot be written.

    _warn(warnings)
    log.info("enrolling %s; its keys go in %s", name, store.where)
    await namespaces.await_departures(provider, mapped.values())
    await namespaces.ensure(remote, Peering(name, consumer.consumer_id, mapped), wish.pod_security)
    await granting.grant(admin, name, scope, clusters.runtime_class)
    await finalizers.withdraw_request(admin, await admin.find(NODES.named(name)))
    try:
        await finalizers.strip_in(provider, set(before.values()) - set(mapped.values()))
    except KubeError as error:
        log.warning("copies in a namespace that is no longer offloaded keep a finalizer: %s", error)
    await enrol.enrol(
        admin, store, name, server=wish.server, lifetime=wish.certificate_lifetime, terms=terms
    )


def _refuse_helms(runtime_class: Json | None) -> None:
    if runtime_class and labels_of(runtime_class).get("app.kubernetes.io/managed-by") == "Helm":
        name = runtime_class["metadata"]["name"]
        raise VkError(
            f"the peering {name} is installed with Helm. Change it with `vk peer {name}`, "
            "or choose another name."
        )


async def _provider_warnings(wish: Wish, remote: Api, *, enrolled: bool) -> list[str]:
    """A node that is enrolled may have pods to look after, so its placement never stops it."""
    try:
        found = await preflight.check_placement(remote, wish.placement, scales=wish.states_capacity)
    except VkError as error:
        if not enrolled or isinstance(error, KubeError):
            raise
        found = [str(error)]
    return found + await gaps.optional_rights(remote, wish.scope.namespaces.values())


async def _check_change(
    admin: Api, name: str, old: Scope, new: Scope, *, only_removals: bool
) -> list[str]:
    """Raises VkError while a vk with other options holds the node. Else warns of what goes."""
    removed = old.beyond(new)
    added = [] if only_removals else new.beyond(old)
    if (removed or added) and (host := await waiting.running_daemon(admin, name)):
        difference = f"with {', '.join(removed)}" if removed else f"without {', '.join(added)}"
        raise VkError(
            f"`vk run {name}` is running on {host} {difference}. Give the same options to run "
            "beside it, or stop it first to change them; its pods keep running meanwhile."
        )
    return [f"removing what {name} had for {flag}, which is not given now" for flag in removed]


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
