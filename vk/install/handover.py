"""Keeps an upgrade from deleting what earlier charts made, and controllers now look after.

Those charts rendered rights and limits into each namespace, and tokens that never expire. Helm and
Argo CD delete what a chart no longer renders, unless the live object says otherwise. That would
take vk's rights, a guest's limits and the gateways' slices away until the new pods are up.
"""

import contextlib
from collections.abc import Iterable, Mapping

from vk.errors import VkError
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.in_cluster import in_cluster
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    QUOTAS,
    ROLE_BINDINGS,
    ROLES,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
    Resource,
)
from vk.peering import network
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL

KEEP = {
    "helm.sh/resource-policy": "keep",
    "argocd.argoproj.io/sync-options": "Prune=false",
    "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
}
_LIMITS = (
    QUOTAS,
    Resource("v1", "LimitRange", "limitranges"),
    Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"),
)


async def keep(
    api: Api, name: str, consumer_id: str | None, home: str, namespaces: Iterable[str]
) -> int:
    """Mark an earlier chart's objects as kept, and return how many were not marked yet.

    Give `consumer_id` in the provider only. `home` is the release's namespace, and `namespaces`
    are those of this cluster that stay in the peering. In any other, Helm removes the objects.
    """
    labels = {PEERING_LABEL: name, CONSUMER_LABEL: consumer_id}
    labels["app.kubernetes.io/managed-by"] = "Helm"
    roles = [network.gateway_role(name, consumer_id)]
    credentials = [SECRETS.at(home, network.lasting_link_token(name))]
    if consumer_id:
        roles += [f"vk:{name}:for:{consumer_id}"]
        credentials += [
            SECRETS.at(home, f"vk-{name}-token"),
            SECRETS.at(home, network.link_secret(name)),
            SERVICE_ACCOUNTS.at(home, f"vk-{name}-invitation"),  # Of a file not yet accepted.
        ]
    else:
        roles += [f"vk:{name}:autonomy", f"vk:{name}:volumes"]
    marked = 0

    async def mark(path: str, **more: object) -> Json | None:
        """Mark the object if the chart made it for this peering, and then return it."""
        nonlocal marked
        found = await api.metadata(path)
        if not found or any(labels_of(found).get(key) != value for key, value in labels.items()):
            return None
        if not KEEP.items() <= annotations_of(found).items():
            await api.patch(path, {"metadata": {"annotations": KEEP, **more}})
            marked += 1
        return found

    async def mark_in(namespace: str) -> None:
        """Mark the earlier chart's RoleBindings, Roles and limits in one namespace as kept."""
        for role in roles:
            if binding := await mark(ROLE_BINDINGS.at(namespace, role)):
                # The Role then goes with its binding, so no controller needs a right to Roles.
                owner = {"apiVersion": ROLE_BINDINGS.api_version, "kind": ROLE_BINDINGS.kind}
                owner |= {"name": role, "uid": binding["metadata"]["uid"]}
                await mark(ROLES.at(namespace, role), ownerReferences=[owner])
        for resource in _LIMITS if consumer_id else ():
            await mark(resource.at(namespace, f"vk-{name}"))

    await parallel.each(mark_in, namespaces)
    await parallel.each(mark, credentials)
    return marked


async def run_as_job(name: str, consumer_id: str | None, mapped: Mapping[str, str]) -> int:
    """Run `keep` as the chart's Job, and then delete the Job's own bindings, even after a failure.

    Helm deletes them too, unless it is interrupted.
    """
    if not (access := in_cluster("provider" if consumer_id else "consumer")):
        raise VkError("this command runs only in the chart's Job. `vk peer` does the same itself.")
    binding = f"vk:{name}:handover" + (f":for:{consumer_id}" if consumer_id else "")
    async with Api(access) as api, contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(api.delete, CLUSTER_ROLE_BINDINGS.named(binding))
        stack.push_async_callback(api.delete, ROLE_BINDINGS.at(access.namespace, binding))
        namespaces = mapped.values() if consumer_id else mapped.keys()
        return await keep(api, name, consumer_id, access.namespace, namespaces)
