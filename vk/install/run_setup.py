"""Sets a peering up for `vk run`, with an admin's kubeconfig for each cluster.

A restart with the same options looks at the consumer as the node, and acts as the admin only if
something is missing there.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from vk.agent import namespaces as mapped_namespaces
from vk.daemon import finalizers
from vk.errors import VkError, listed
from vk.identity import state
from vk.identity.folders import fingerprint
from vk.identity.state import State
from vk.identity.store import Store
from vk.install import (
    enrol,
    namespaces,
    preflight,
    run_objects,
    volume_data,
    waiting,
)
from vk.kube import cluster, permissions
from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import KubeError
from vk.kube.permissions import rule
from vk.kube.resources import CLUSTER_ROLES, NODES, Json
from vk.kube.status import deleting
from vk.peering import remedies, rights
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, labels_of
from vk.peering.names import Peering

log = logging.getLogger(__name__)

INSPECTION_TIMEOUT = 15.0  # A restart skips the checks of a cluster that is slower than this.
_ADMIN_RULES = [
    *enrol.RULES,
    rule("get", "nodes namespaces"),
    *(
        rule("list patch", each.plural, each.api_version.partition("/")[0])
        for each in run_objects.KINDS
    ),
]


@dataclass(frozen=True)
class Scope:
    """The options that decide what a node is granted."""

    namespaces: Mapping[str, str]
    approve_serving: bool
    volumes: bool = False

    def beyond(self, other: "Scope") -> list[str]:
        """Return the flags that grant something in this scope and not in `other`."""
        mapped = [f"{k}={v}" for k, v in self.namespaces.items() if other.namespaces.get(k) != v]
        flags = {
            "--approve-serving": self.approve_serving and not other.approve_serving,
            "--volumes": self.volumes and not other.volumes,
            f"--offload {listed(mapped)}": bool(mapped),
        }
        return [flag for flag, more in flags.items() if more]


@dataclass(frozen=True)
class RunRequest:
    """The peering that the user has asked `vk run` for."""

    name: str
    namespaces: Mapping[str, str]
    options: Options
    ambiguity: str | None  # Why the consumer may not be the cluster that the user means.

    @property
    def scope(self) -> Scope:
        """The namespaces and options that decide which rights the node needs."""
        return Scope(self.namespaces, self.options.approve_serving, self.options.volumes)

    @property
    def terms(self) -> Json:
        """The options that are stored with the keys. A change of any calls for a new set-up."""
        classes = list(self.options.remote_storage_class[1:])
        return {
            "namespaces": dict(self.namespaces),
            "autonomy": self.options.autonomy,
            "approve_serving": self.options.approve_serving,
            "pod_security": self.options.pod_security,
            "server": self.options.server,
            **({"volumes": True} if self.options.volumes else {}),  # As earlier releases stored it.
            **({"further_classes": classes} if classes else {}),
        }

    @cached_property
    def objects(self) -> list[Json]:
        """What the consumer must have."""
        return rights.consumer_objects(
            self.name,
            self.namespaces,
            approve_serving=self.options.approve_serving,
            volumes=self.options.volumes,
            remote_classes=self.options.remote_storage_class,
            routed=self.options.routed_pod_network,
        )


async def prepare(
    request: RunRequest, store: Store, admin: ClusterAccess | VkError, provider: Api
) -> None:
    """Set the peering up, unless it is there with these options and lacks nothing. Raises VkError.

    Without an admin's kubeconfig, `admin` is the error that says so, and a fault is only logged.
    """
    stored, terms = await state.load(store, request.name), request.terms
    if isinstance(admin, VkError):
        if stored is None:
            raise admin
        if any(stored.record.terms.get(key, value) != value for key, value in terms.items()):
            raise VkError(f"changed options need a new enrolment, but there is {admin}")
        if faults := await _inspect(request, stored, provider):
            log.warning("%s. To mend that, start vk once with an admin's --kubeconfig", faults)
        return
    terms |= {"consumer": fingerprint(admin), "provider": fingerprint(provider.access)}
    faults = ""
    unchanged = stored is not None and stored.record.terms == terms
    if stored and unchanged and not (faults := await _inspect(request, stored, provider)):
        return
    if request.ambiguity and not stored:
        raise VkError(request.ambiguity)
    async with Api(admin) as api:
        try:
            consumer_id = (await preflight.check_cluster(api, _ADMIN_RULES)).uid
            rules = [*rights.provider_rules("capacity"), rule("get", "namespaces")]
            remote = await preflight.check_cluster(provider, rules, consumer_id=consumer_id)
        except VkError as error:
            if not unchanged:
                raise
            log.warning("%s. vk starts all the same, but cannot mend that: %s", faults, error)
            return
        sides = [PeeringSide(each, request.name, consumer_id) for each in (api, provider)]
        before = await _check(request, store, sides[0], sides[1], remote, enrolled=bool(stored))
        await _check_change(sides[0], before, request.scope, only_removals=unchanged)
        log.info("enrolling %s; its keys go in %s", request.name, store.where)
        await _set_up(request, sides[0], sides[1], before)
        server, lifetime = request.options.server, request.options.certificate_lifetime
        await enrol.enrol(api, store, request.name, server=server, lifetime=lifetime, terms=terms)
    if faults:
        log.info("mended: %s", faults)


async def _inspect(request: RunRequest, stored: State, provider: Api) -> str:
    """Describe what the consumer lacks, as the node sees it, and log warnings on the provider.

    A cluster that does not answer is skipped, and the daemon will wait for it.
    """
    faults: list[str] = []

    async def in_consumer() -> None:
        """Withdraw any `vk unpeer` request from the Node, and note the consumer's faults."""
        async with _ignoring_outages(), Api(stored.access()) as api:
            node = await api.find(NODES.named(request.name), timeout=cluster.REACH_TIMEOUT)
            await finalizers.withdraw_request(api, node)
            if preflight.offloaded(node) not in ({}, request.namespaces):
                faults.append("the node last ran with another --offload")
            faults.extend(await run_objects.faults(api, request.objects))

    async def in_provider() -> None:
        async with _ignoring_outages():
            await cluster.version(provider, PROBE_TIMEOUT)
            _warn(await _provider_warnings(request, provider, enrolled=True))

    await asyncio.gather(in_consumer(), in_provider())
    return listed(faults) if faults else ""


@contextlib.asynccontextmanager
async def _ignoring_outages() -> AsyncIterator[None]:
    """End the block silently if a cluster fails or takes over INSPECTION_TIMEOUT."""
    with contextlib.suppress(KubeError, TimeoutError):
        async with asyncio.timeout(INSPECTION_TIMEOUT):
            yield


async def _check(
    request: RunRequest,
    store: Store,
    consumer: PeeringSide,
    provider: PeeringSide,
    provider_cluster: preflight.Cluster,
    *,
    enrolled: bool,
) -> Mapping[str, str]:
    """Raise VkError unless the peering can be set up. Returns the namespaces that it had."""
    name, mapped, volumes = request.name, request.namespaces, request.options.volumes
    existing = await preflight.check_name(consumer.api, name, provider_cluster)
    needed = rights.provider_rules("mapped", *["volumes"] * volumes)
    await permissions.require_in_each(provider.api, needed, mapped.values())
    await enrol.check_store(store, name, consumer.consumer_id)
    if labels_of(existing.runtime_class).get("app.kubernetes.io/managed-by") == "Helm":
        raise VkError(
            f"the peering {name} is installed with Helm. Change it with "
            f"{remedies.peer_again(name)}, or choose another name."
        )
    warnings = await preflight.check_consumer(consumer, mapped, existing.namespaces)
    if volumes:
        await preflight.check_own_storage_classes(consumer.api, name, request.options)
    warnings += await volume_data.stranded(consumer, provider, mapped.values() if volumes else ())
    present = await preflight.check_provider(provider, mapped)
    if any(each is None or deleting(each) for each in present.values()):
        await permissions.require(provider.api, [rule("create patch", "namespaces")])
    warnings += await _provider_warnings(request, provider.api, enrolled=enrolled)
    await store.write({})  # Fail here, before anything has changed, if it cannot be written.
    _warn(warnings)
    return existing.namespaces


async def _check_change(
    consumer: PeeringSide, before: Mapping[str, str], new: Scope, *, only_removals: bool
) -> None:
    """Refuse a change of scope while another vk holds the node, and log what it takes away."""
    # Another vk's state may be anywhere, so the roles must say what the node has now.
    roles = await consumer.items(CLUSTER_ROLES, consumer.selector)
    rules = [each for role in roles for each in role.get("rules") or []]
    granted = {resource for each in rules for resource in each.get("resources", ())}
    old, name = Scope(before, "signers" in granted, "persistentvolumes" in granted), consumer.name
    removed = old.beyond(new)
    added = [] if only_removals else new.beyond(old)
    if (removed or added) and (host := await waiting.running_daemon(consumer.api, name)):
        difference = f"with {', '.join(removed)}" if removed else f"without {', '.join(added)}"
        raise VkError(
            f"`vk run {name}` is running on {host} {difference}. Give the same options to run "
            "beside it, or stop it first to change them; its pods keep running meanwhile."
        )
    _warn([f"removing what {name} had for {flag}, which is not given now" for flag in removed])


async def _set_up(
    request: RunRequest, consumer: PeeringSide, provider: PeeringSide, before: Mapping[str, str]
) -> None:
    """Make the consumer's objects and the provider's namespaces. `before` has the earlier ones."""
    name, mapped = request.name, request.namespaces
    await namespaces.wait_for_deletions(provider, mapped.values())
    peering = Peering(name, consumer.consumer_id, mapped)
    await mapped_namespaces.ensure(provider.api, peering, request.options.pod_security)
    await run_objects.apply(consumer.api, request.objects)
    await run_objects.prune(consumer, request.objects)
    await finalizers.withdraw_request(consumer.api, await consumer.api.find(NODES.named(name)))
    try:
        left = set(before.values()) - set(mapped.values())
        await finalizers.strip_in(provider.api, peering.selector, left)
    except KubeError as error:
        log.warning("copies in a namespace that is no longer offloaded keep a finalizer: %s", error)


async def _provider_warnings(request: RunRequest, provider: Api, *, enrolled: bool) -> list[str]:
    """Check the provider's nodes and classes. Returns warnings, or raises VkError.

    An enrolled node may have pods to look after, so for it every problem is only a warning.
    """
    try:
        return await preflight.check_placement(provider, request.options)
    except VkError as error:
        if not enrolled or isinstance(error, KubeError):
            raise
        return [str(error)]


def _warn(warnings: list[str]) -> None:
    for warning in warnings:
        log.warning("%s", warning)
