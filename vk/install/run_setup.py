"""What `vk run` sets up for itself when a person starts it with two admin kubeconfigs."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from vk.daemon import grants
from vk.errors import VkError
from vk.identity import state
from vk.identity.folders import fingerprint
from vk.identity.state import State
from vk.identity.store import Store
from vk.install import (
    enrol,
    finalizers,
    namespaces,
    policies,
    preflight,
    run_objects,
    volume_data,
    volume_setup,
    waiting,
)
from vk.install.run_objects import Drift, Scope
from vk.kube import cluster, permissions
from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import KubeError
from vk.kube.resources import NODES, Json
from vk.kube.status import deleting
from vk.peering import remedies
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, labels_of
from vk.peering.names import Peering

log = logging.getLogger(__name__)

# How long a restart looks for drift. It skips a provider that is slow to answer.
INSPECTION_TIMEOUT = 15.0

_ADMIN_RULES = [
    *enrol.RULES,
    policies.ADMIN_RULE,
    grants.rule("get", "nodes namespaces"),
    grants.rule("get patch", "runtimeclasses", "node.k8s.io"),
    grants.rule(
        "patch", "clusterroles clusterrolebindings roles rolebindings", "rbac.authorization.k8s.io"
    ),
]
_REMOTE_RULES = [*grants.PROVIDER_CLUSTER_RULES, grants.rule("get", "namespaces")]


@dataclass(frozen=True)
class RunRequest:
    """The peering that the user asked `vk run` for."""

    name: str
    namespaces: Mapping[str, str]
    options: Options
    ambiguity: str | None  # Why the consumer may not be the cluster that the user means.

    @property
    def scope(self) -> Scope:
        options = self.options
        return Scope(self.namespaces, options.approve_serving, options.volumes)


async def prepare(
    request: RunRequest, store: Store, admin: ClusterAccess | VkError, remote: Api
) -> None:
    """Enrol the node, or mend what has drifted if it is enrolled with the same options.

    Without an admin's kubeconfig, `admin` is the error that says so, and drift is only logged.
    """
    stored = await state.load(store, request.name)
    # These are stored with the keys. A change in any of them calls for a new enrolment.
    terms: Json = {
        "namespaces": dict(request.namespaces),
        "autonomy": request.options.autonomy,
        "approve_serving": request.scope.approve_serving,
        "pod_security": request.options.pod_security,
        "server": request.options.server,
    }
    if request.options.volumes:  # Absent otherwise, so that an upgrade needs no enrolment.
        terms["volumes"] = True
    if isinstance(admin, VkError):
        if stored is None:
            raise admin
        if any(stored.record.terms.get(key, value) != value for key, value in terms.items()):
            raise VkError(f"changed options need a new enrolment, but there is {admin}")
        for drift in await _inspect(request, stored, remote):
            log.warning("%s. To mend that, start vk once with an admin's --kubeconfig", drift.text)
        return
    terms |= {"consumer": fingerprint(admin), "provider": fingerprint(remote.access)}
    async with Api(admin) as admin_api:
        if stored is None or stored.record.terms != terms:
            await _set_up(request, store, admin_api, remote, terms, enrolled=stored is not None)
        elif found := await _inspect(request, stored, remote, admin_api):
            what = "; ".join(drift.text for drift in found)
            essential = any(drift.essential for drift in found)
            try:
                if essential:
                    await _set_up(request, store, admin_api, remote, terms, enrolled=True)
                else:
                    await _mend(request, stored, found, admin_api, remote)
                log.info("mended: %s", what)
            except VkError as error:
                if essential:
                    raise
                log.warning("%s. vk starts all the same, but cannot mend that: %s", what, error)


async def _inspect(
    request: RunRequest, stored: State, remote: Api, admin: Api | None = None
) -> list[Drift]:
    """Find drift. A cluster that does not answer has none, and the daemon will wait for it."""
    name, scope = request.name, request.scope
    found: list[Drift] = []

    async def consumer() -> None:
        async with _ignoring_outages(), Api(stored.access()) as api:
            node = await api.find(NODES.named(name), timeout=cluster.REACH_TIMEOUT)
            await finalizers.withdraw_request(api, node)
            if preflight.offloaded(node) not in ({}, scope.namespaces):
                found.append(
                    Drift("consumer", "the node last ran with another --offload", essential=True)
                )
            drift = await run_objects.consumer_drift(api, name, scope)
            if drift and admin:  # Only an admin sees that a namespace is yet to be made.
                with contextlib.suppress(KubeError):
                    there = await run_objects.existing_namespaces(admin, scope.namespaces)
                    mapped = {each: scope.namespaces[each] for each in there}
                    granted = dataclasses.replace(scope, namespaces=mapped)
                    drift = await run_objects.consumer_drift(api, name, granted)
            found.extend(drift)

    async def provider() -> None:
        async with _ignoring_outages():
            await cluster.version(remote, PROBE_TIMEOUT)
            _warn(await _provider_warnings(request, remote, enrolled=True))
            peering = Peering(name, stored.record.consumer_id, scope.namespaces)
            found.extend(await run_objects.provider_drift(remote, peering))

    await asyncio.gather(consumer(), provider())
    return found


@contextlib.asynccontextmanager
async def _ignoring_outages() -> AsyncIterator[None]:
    with contextlib.suppress(KubeError, TimeoutError):
        async with asyncio.timeout(INSPECTION_TIMEOUT):
            yield


async def _mend(
    request: RunRequest, stored: State, found: list[Drift], admin: Api, remote: Api
) -> None:
    """Repair drift as the admin. The provider is contacted only if it has drifted itself."""
    name = request.name
    await cluster.reach(admin)
    await permissions.require(admin, _ADMIN_RULES)
    runtime_class = await preflight.own_runtime_class(admin, name)
    _refuse_helm_peering(runtime_class)
    old = await run_objects.in_force(admin, name, request.namespaces)
    _warn(await _check_change(admin, name, old, request.scope, only_removals=True))
    await run_objects.apply(admin, name, request.scope, runtime_class)
    peering = Peering(name, stored.record.consumer_id, request.namespaces)
    if any(drift.role == "provider" for drift in found):
        await namespaces.ensure(remote, peering, request.options.pod_security)


async def _set_up(
    request: RunRequest, store: Store, admin: Api, remote: Api, terms: Json, *, enrolled: bool
) -> None:
    name, scope, mapped = request.name, request.scope, request.namespaces
    if request.ambiguity and not enrolled:
        raise VkError(request.ambiguity)
    consumer_id = (await preflight.check_cluster(admin, _ADMIN_RULES)).uid
    provider_cluster = await preflight.check_cluster(remote, _REMOTE_RULES, consumer_id=consumer_id)
    existing = await preflight.check_name(admin, name, provider_cluster)
    consumer, provider = (
        PeeringSide(admin, name, consumer_id),
        PeeringSide(remote, name, consumer_id),
    )
    before = existing.namespaces
    await permissions.require_in_each(remote, grants.PROVIDER_NEEDED_RULES, mapped.values())
    record = await enrol.check_store(store, name, consumer_id)
    _refuse_helm_peering(existing.runtime_class)
    warnings = await preflight.check_consumer(consumer, mapped, before)
    if scope.volumes:
        await permissions.require_in_each(remote, grants.PROVIDER_VOLUME_RULES, mapped.values())
        warnings += await volume_setup.check_consumer(admin, name, mapped)
    warnings += await volume_data.stranded(
        consumer, provider, mapped.values() if scope.volumes else ()
    )
    present = await preflight.check_provider(provider, mapped)
    if any(each is None or deleting(each) for each in present.values()):
        await permissions.require(remote, [grants.rule("create patch", "namespaces")])
    warnings += await _provider_warnings(request, remote, enrolled=enrolled)
    old = await run_objects.in_force(admin, name, before)
    same = record is not None and record.terms == terms
    warnings += await _check_change(admin, name, old, scope, only_removals=same)
    await store.write({})  # Fail here, before anything has changed, if it cannot be written.

    _warn(warnings)
    log.info("enrolling %s; its keys go in %s", name, store.where)
    await namespaces.wait_for_deletions(provider, mapped.values())
    await namespaces.ensure(
        remote, Peering(name, consumer_id, mapped), request.options.pod_security
    )
    await run_objects.apply(admin, name, scope, existing.runtime_class)
    await finalizers.withdraw_request(admin, await admin.find(NODES.named(name)))
    try:
        await finalizers.strip_in(provider, set(before.values()) - set(mapped.values()))
    except KubeError as error:
        log.warning("copies in a namespace that is no longer offloaded keep a finalizer: %s", error)
    await enrol.enrol(
        admin,
        store,
        name,
        server=request.options.server,
        lifetime=request.options.certificate_lifetime,
        terms=terms,
    )


def _refuse_helm_peering(runtime_class: Json | None) -> None:
    if runtime_class and labels_of(runtime_class).get("app.kubernetes.io/managed-by") == "Helm":
        name = runtime_class["metadata"]["name"]
        raise VkError(
            f"the peering {name} is installed with Helm. Change it with "
            f"{remedies.peer_again(name)}, or choose another name."
        )


async def _provider_warnings(request: RunRequest, remote: Api, *, enrolled: bool) -> list[str]:
    """An enrolled node may have pods to look after, so a bad placement gets only a warning."""
    try:
        found = await preflight.check_placement(remote, request.options)
        found += await volume_setup.check_provider(remote, request.options)
    except VkError as error:
        if not enrolled or isinstance(error, KubeError):
            raise
        found = [str(error)]
    return found + await run_objects.optional_rights_warnings(remote, request.namespaces.values())


async def _check_change(
    admin: Api, name: str, old: Scope, new: Scope, *, only_removals: bool
) -> list[str]:
    """Refuse a change while another vk holds the node. Returns a warning for each removal."""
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
