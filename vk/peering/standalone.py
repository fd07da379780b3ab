"""What `vk run` sets up for itself when a person starts it with two admin kubeconfigs."""

import hashlib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vk.errors import VkError
from vk.identity import authorities, state
from vk.identity.state import State
from vk.identity.store import Store
from vk.kube import cluster
from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.cache import key_of
from vk.kube.credentials import Access
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    CONFIG_MAPS,
    NAMESPACES,
    NODES,
    ROLE_BINDINGS,
    ROLES,
    RUNTIME_CLASSES,
    Json,
)
from vk.names import CONSUMER_LABEL, PEERING_LABEL, Peering
from vk.node.objects import runtime_class
from vk.peering import checks, enrol, grants, namespaces
from vk.peering.layout import report_on

log = logging.getLogger(__name__)

_KINDS = {
    resource.kind: resource
    for resource in (CLUSTER_ROLES, CLUSTER_ROLE_BINDINGS, ROLES, ROLE_BINDINGS, RUNTIME_CLASSES)
}
_ADMIN_RULES = [
    *enrol.RULES,
    grants.rule("get", "nodes namespaces"),
    grants.rule("get patch", "runtimeclasses", "node.k8s.io"),
    grants.rule(
        "patch", "clusterroles clusterrolebindings roles rolebindings", "rbac.authorization.k8s.io"
    ),
]


@dataclass(frozen=True)
class Wish:
    name: str
    namespaces: Mapping[str, str]
    autonomy: bool
    approve_serving: bool
    pod_security: str | None
    server: str | None
    certificate_lifetime: int


def fingerprint(access: Access) -> str:
    """Tells clusters apart with no request. The address alone is often 127.0.0.1:6443."""
    return hashlib.sha256(access.server.encode() + (access.ca or b"")).hexdigest()[:12]


def default_folder(name: str, consumer: Access) -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(home, "vk", f"{name}-{fingerprint(consumer)}")


async def prepare(wish: Wish, store: Store, admin: Access | VkError, provider: Access) -> None:
    """Enrol, unless that was done on the same terms. `admin` may be why there is none."""
    stored = await state.load(store, wish.name)
    terms: Json = {
        "namespaces": dict(wish.namespaces),
        "autonomy": wish.autonomy,
        "approve_serving": wish.approve_serving,
        "pod_security": wish.pod_security,
        "server": wish.server,
    }
    if isinstance(admin, VkError):
        if stored is None:
            raise admin
        if any(stored.record.terms.get(key, value) != value for key, value in terms.items()):
            raise VkError(f"changed options need a new enrolment, but there is {admin}")
        return
    terms |= {"consumer": fingerprint(admin), "provider": fingerprint(provider)}
    async with Api(admin) as admin_api, Api(provider) as provider_api:
        if stored and stored.record.terms == terms and await _intact(stored, provider_api, wish):
            return
        await _set_up(wish, store, admin_api, provider_api, terms)


async def _intact(stored: State, provider: Api, wish: Wish) -> bool:
    """False only when a cluster says that something is gone, as after `vk unpeer`."""
    try:
        async with Api(stored.access()) as node:
            path = CONFIG_MAPS.at(authorities.NAMESPACE, authorities.ROOT)
            await node.get(path, timeout=PROBE_TIMEOUT)
        for remote in wish.namespaces.values():
            await provider.get(NAMESPACES.named(remote), timeout=PROBE_TIMEOUT)
    except ApiError as error:
        return (error.role, error.status) not in (("consumer", 403), ("provider", 404))
    except KubeError:
        pass  # The daemon waits for it.
    return True


async def _set_up(wish: Wish, store: Store, admin: Api, provider: Api, terms: Json) -> None:
    name = wish.name
    await checks.reach(admin)
    await checks.reach(provider)
    await checks.rights(admin, _ADMIN_RULES)
    await checks.rights(
        provider, [*grants.PROVIDER_CLUSTER_RULES, grants.rule("get", "namespaces")]
    )
    for remote in wish.namespaces.values():
        await checks.rights(provider, grants.PROVIDER_NAMESPACE_RULES, remote)
    peering = Peering(name, await cluster.cluster_id(admin), wish.namespaces)
    provider_id = await cluster.cluster_id(provider)
    if provider_id == peering.consumer_id:
        raise VkError(
            f"the consumer and the provider are the same cluster, at {admin.server}. "
            "Choose the provider with --remote-kubeconfig or --remote-context."
        )
    await enrol.check_store(store, name, peering.consumer_id)
    existing = await checks.name_is_free(admin, name, provider_id)
    if existing and existing["metadata"]["labels"].get("app.kubernetes.io/managed-by") == "Helm":
        raise VkError(
            f"the peering {name} is installed with Helm. Change it with `vk peer {name}`, "
            "or choose another name."
        )
    await checks.none_stranded(admin, name, await offloaded(admin, name), wish.namespaces)
    if None in (await namespaces.check(provider, peering)).values():
        await checks.rights(provider, [grants.rule("create patch", "namespaces")])
    await store.write({})  # Fail here, before anything has changed, if it cannot be written.

    log.info("enrolling %s; its keys go in %s", name, store.where)
    await namespaces.ensure(provider, peering, wish.pod_security)
    await _grant(admin, wish)
    await enrol.enrol(
        admin, store, name, server=wish.server, lifetime=wish.certificate_lifetime, terms=terms
    )


async def offloaded(consumer: Api, name: str) -> dict[str, str]:
    """The namespaces that the node last ran with."""
    return dict(report_on(await consumer.find(NODES.named(name))).get("namespaces", {}))


async def _grant(admin: Api, wish: Wish) -> None:
    wanted = grants.consumer_grants(
        wish.name, wish.namespaces, autonomy=wish.autonomy, approve_serving=wish.approve_serving
    )
    for obj in (runtime_class(wish.name), *wanted):
        await admin.apply(_KINDS[obj["kind"]].of(obj), obj)
    keys = set(map(key_of, wanted))
    for resource in (ROLE_BINDINGS, ROLES):
        for obj in await admin.items(
            resource.at(), {"labelSelector": f"{PEERING_LABEL}={wish.name},!{CONSUMER_LABEL}"}
        ):
            if key_of(obj) not in keys:
                await admin.delete(resource.of(obj))
