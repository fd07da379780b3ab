"""Keeps the ResourceQuota, LimitRange and NetworkPolicy vk-NAME in a guest's namespaces."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import orjson

from vk.agent.guest_limits import KINDS
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.resources import QUOTAS, Json, Resource
from vk.node.usage import key_metadata
from vk.peering import layout
from vk.peering.names import Peering
from vk.policies.spec import NETWORK_POLICIES


def is_counted(quota: Json) -> bool:
    """Whether a ResourceQuota is in force, which it is once Kubernetes has counted its use."""
    status, hard = quota.get("status") or {}, quota["spec"].get("hard") or {}
    return status.get("hard") == hard and hard.keys() <= (status.get("used") or {}).keys()


class _Digests(NamedTuple):
    """Of a limit's spec as the agent wanted it, and as the API server stored it."""

    wanted: str
    stored: str


class Limits:
    """Watches and writes the limits. Its methods raise KubeError.

    The server fills in defaults and respells amounts, so a stored limit cannot be compared with the
    wanted one. Each is written once, and again when the wanted or the stored spec has changed.
    """

    def __init__(self, provider: Api, peering: Peering) -> None:
        self._provider = provider
        self._peering = peering
        self._name = f"vk-{peering.remote_name}"
        self.caches = {
            kind: Cache(provider, kind, fields=f"metadata.name={self._name}", trim=self._trim)
            for kind in KINDS
        }
        self._written: dict[tuple[Resource, str], _Digests] = {}  # By kind and namespace.

    def _trim(self, limit: Json) -> Json:
        """Return what the caches keep of a limit, with a digest in place of its spec."""
        return {
            "metadata": key_metadata(limit),
            "digest": _digest(limit["spec"]),
            "own": self._peering.owns(limit),
            "counted": is_counted(limit),
            "allows": "ingress" in limit["spec"] or "egress" in limit["spec"],
        }

    def namespaces(self) -> set[str]:
        """Return the namespaces that have any of the peering's limits."""
        found = (each for cache in self.caches.values() for each in cache.values())
        return {each["metadata"]["namespace"] for each in found if each["own"]}

    def exist_in(self, namespace: str) -> bool:
        """Whether the namespace has any of the peering's limits."""
        return any(self._cached(kind, namespace) for kind in KINDS)

    def only_isolates(self, namespace: str) -> bool:
        """Whether the terms' policy has left its rules to the copies of the guest's policies."""
        policy = self._cached(NETWORK_POLICIES, namespace)
        return bool(policy and not policy["allows"])

    async def in_force(self, namespace: str, kinds: Iterable[Resource], *, cached: bool) -> bool:
        """Whether these limits exist as `ensure` wrote them, and the quota has been counted.

        The caches answer if `cached` is true, and otherwise the API server does.
        """
        for kind in kinds:
            if cached:
                limit = self._cached(kind, namespace)
            else:
                found = await self._provider.find(kind.at(namespace, self._name))
                limit = self._trim(found) if found else None
            if not limit or limit["digest"] != self._written[kind, namespace].stored:
                return False
            if kind == QUOTAS and not limit["counted"]:
                return False
        return True

    async def ensure(self, namespace: str, specs: Mapping[Resource, Json]) -> None:
        """Give the namespace exactly the limits that have a spec in `specs`."""
        for kind in KINDS:
            cached, spec = self._cached(kind, namespace), specs.get(kind)
            written = self._written.get((kind, namespace))
            if spec is None:
                self._written.pop((kind, namespace), None)
                if cached:
                    await self._provider.delete(kind.at(namespace, self._name))
            elif not cached or written != _Digests(_digest(spec), cached["digest"]):
                stored = await self._write(kind, namespace, spec)
                self._written[kind, namespace] = _Digests(_digest(spec), _digest(stored["spec"]))

    def forget(self, namespace: str) -> None:
        """Drop what is remembered of a namespace that is gone."""
        for kind in KINDS:
            self._written.pop((kind, namespace), None)

    def _cached(self, kind: Resource, namespace: str) -> Json | None:
        """Return the namespace's cached limit of this kind, or None unless the peering owns it."""
        found = self.caches[kind].get((namespace, self._name))
        return found if found and found["own"] else None

    async def _write(self, kind: Resource, namespace: str, spec: Json) -> Json:
        """Create the limit or replace its whole spec, and return it as stored."""
        path, labels = kind.at(namespace, self._name), layout.APP_LABELS | self._peering.labels
        if (old := await self._provider.find(path)) is None:
            new = kind.new({"name": self._name, "labels": labels}, spec=spec)
            return await self._provider.apply(path, new)
        # An apply would leave the fields that Helm or an edit has added. The annotations stay, as
        # one of them keeps Helm from deleting what an earlier chart made.
        metadata = old["metadata"] | {"labels": layout.labels_of(old) | labels}
        return await self._provider.replace(path, kind.new(metadata, spec=spec))


def _digest(spec: Json) -> str:
    return hashlib.sha256(orjson.dumps(spec, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
