"""Keeps RoleBindings of fixed names in some namespaces, for the controllers that grant rights.

Every request names its object: lists select by name, and writes are server-side applies. So each
RBAC rule that this needs can have `resourceNames`.
"""

import asyncio
from collections.abc import Collection, Mapping

from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.cache import FORBIDDEN_RETRY, Cache, Listener, key_of
from vk.kube.errors import KubeError
from vk.kube.resources import CLUSTER_ROLES, ROLE_BINDINGS, Json

_RBAC = "rbac.authorization.k8s.io"


def user(name: str) -> Json:
    """Return the subject of a binding for this user."""
    return {"apiGroup": _RBAC, "kind": "User", "name": name}


def service_account(namespace: str, name: str) -> Json:
    """Return the subject of a binding for this ServiceAccount."""
    return {"kind": "ServiceAccount", "namespace": namespace, "name": name}


class Bindings:
    """One RoleBinding in a namespace for each ClusterRole in `subjects`, under that role's name.

    Each binding is owned by its ClusterRole. Kubernetes thus deletes the bindings when Helm deletes
    the role, even if no controller runs any more.

    `obsolete` names the RoleBindings that an earlier release made for the same purpose. They
    are deleted once a namespace no longer needs them, except in the namespace `home`.
    """

    def __init__(
        self,
        api: Api,
        subjects: Mapping[str, Json],
        labels: Mapping[str, str],
        *,
        obsolete: Collection[str] = (),
        home: str | None = None,
    ) -> None:
        self._api = api
        self._subjects = subjects
        self._labels = dict(labels)
        self._caches = {
            name: Cache(api, ROLE_BINDINGS, fields=f"metadata.name={name}") for name in subjects
        }
        self._obsolete_names = obsolete
        self._home = home
        self._obsolete: dict[str, set[str]] = {}  # Those that remain, by namespace.
        self._obsolete_listed = asyncio.Event()

    @property
    def forbidden(self) -> bool:
        """Whether the cluster refuses to list the bindings."""
        return any(cache.forbidden for cache in self._caches.values())

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change of a binding."""
        for cache in self._caches.values():
            cache.listen(listener)

    async def run(self) -> None:
        """Follow the bindings until cancelled."""
        async with asyncio.TaskGroup() as group:
            for cache in self._caches.values():
                group.create_task(cache.run())
            await self._list_obsolete()

    async def synced(self) -> None:
        """Wait until the bindings have been listed once."""
        await self._obsolete_listed.wait()
        for cache in self._caches.values():
            await cache.synced.wait()

    def namespaces(self) -> set[str]:
        """Return the namespaces that have any of the bindings, or an obsolete one."""
        keys = (cache.keys() for cache in self._caches.values())
        return {namespace for each in keys for namespace, _ in each} | self._obsolete.keys()

    def has(self, namespace: str, name: str) -> bool:
        """Whether the cache has the named RoleBinding in the namespace, correct or not."""
        return (namespace, name) in self._caches[name]

    def complete(self, namespace: str) -> bool:
        """Whether the namespace was last seen with every binding as it should be."""
        return all(self._is_right(namespace, name) for name in self._subjects)

    async def ensure(self, namespace: str) -> None:
        """Create or correct the namespace's bindings. Raises KubeError."""
        for name in self._subjects:
            if not self._is_right(namespace, name):
                await self._write(namespace, name)
        await self._delete_obsolete(namespace)

    async def remove(self, namespace: str, keep: Collection[str] = ()) -> None:
        """Delete the namespace's bindings, apart from those named in `keep`. Raises KubeError."""
        for name, cache in self._caches.items():
            binding = cache.get((namespace, name))
            if binding and name not in keep and self._has_labels(binding):
                await self._api.delete(ROLE_BINDINGS.of(binding), uid=binding["metadata"]["uid"])
        await self._delete_obsolete(namespace)

    def _has_labels(self, binding: Json) -> bool:
        return bool(self._labels.items() <= (binding["metadata"].get("labels") or {}).items())

    def _is_right(self, namespace: str, name: str) -> bool:
        """Whether the cached RoleBinding has the wanted role, subject and labels, and an owner."""
        binding = self._caches[name].get((namespace, name))
        return (
            binding is not None
            and binding["roleRef"] == role_ref(name)
            and binding.get("subjects") == [self._subjects[name]]
            and self._has_labels(binding)
            and "ownerReferences" in binding["metadata"]
        )

    async def _write(self, namespace: str, name: str) -> None:
        """Apply the RoleBinding, owned by its ClusterRole. Delete first if the roleRef differs."""
        uid = (await self._api.get(CLUSTER_ROLES.named(name)))["metadata"]["uid"]
        old = self._caches[name].get((namespace, name))
        if old and old["roleRef"] != role_ref(name):  # No update can change a roleRef.
            await self._api.delete(ROLE_BINDINGS.of(old), uid=old["metadata"]["uid"])
        owner = {"apiVersion": CLUSTER_ROLES.api_version, "kind": CLUSTER_ROLES.kind}
        metadata = {
            "namespace": namespace,
            "name": name,
            "labels": self._labels,
            "ownerReferences": [{**owner, "name": name, "uid": uid}],
        }
        new = ROLE_BINDINGS.new(metadata, roleRef=role_ref(name), subjects=[self._subjects[name]])
        await self._api.apply(ROLE_BINDINGS.of(new), new)

    async def _list_obsolete(self) -> None:
        """List the obsolete bindings, once: nothing makes new ones."""
        unlisted, backoff = list(self._obsolete_names), Backoff(longest=FORBIDDEN_RETRY)
        while unlisted:
            query = {"fieldSelector": f"metadata.name={unlisted[-1]}"}
            try:
                found = await self._api.items(ROLE_BINDINGS.at(), query)
            except KubeError:  # The caches meet the same fault, and log it.
                await backoff.wait()
                continue
            unlisted.pop()
            for namespace, name in map(key_of, filter(self._has_labels, found)):
                if namespace != self._home:
                    self._obsolete.setdefault(namespace, set()).add(name)
        self._obsolete_listed.set()

    async def _delete_obsolete(self, namespace: str) -> None:
        for name in self._obsolete.get(namespace, ()):
            await self._api.delete(ROLE_BINDINGS.at(namespace, name))
        self._obsolete.pop(namespace, None)


def role_ref(name: str) -> Json:
    return {"apiGroup": _RBAC, "kind": CLUSTER_ROLES.kind, "name": name}
