"""Creates, updates and deletes the objects that a gateway owns in its own cluster."""

import functools
from collections.abc import Callable, Iterable

from vk.gateway import nameserver, problems
from vk.gateway.objects import Objects
from vk.gateway.owners import Owners
from vk.gateway.problems import Problem
from vk.gateway.settings import Settings
from vk.kube.api import Api
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError, KubeError
from vk.kube.queue import WorkQueue
from vk.kube.resources import Json
from vk.peering.network import SERVICE_LABEL

WORKERS = 8
REPAIR_DELAY = 1.0  # Limits the rate of a fight with another writer.
SUCCESSOR_POLL = 0.1

_Key = tuple[str, str, str]  # Namespace, name and kind.
Wanted = tuple[Key | None, Json]  # An object, and the consumer's Service that it is for, if any.
# These fields are sent, but the stored object may differ in them.
_NOT_COMPARED = ("apiVersion", "kind", "resourceVersion", "clusterIP", "ipFamilyPolicy")


def matches(stored: object, wanted: object) -> bool:
    """True if `stored` has every value that `wanted` sets. The API omits empty values."""
    if isinstance(wanted, dict):
        fields = stored if isinstance(stored, dict) else {}
        return all(matches(fields.get(k), v) for k, v in wanted.items() if k not in _NOT_COMPARED)
    if isinstance(wanted, list):
        items = stored if isinstance(stored, list) else []
        return len(items) == len(wanted) and all(map(matches, items, wanted))
    return stored == wanted or (wanted == "" and stored is None)


def is_tenant_error(error: KubeError, *, in_own_namespace: bool) -> bool:
    """True if a write failed because of a tenant's objects or rules, not a gateway fault."""
    if not isinstance(error, ApiError):
        return False
    own_rules = any(word in error.message for word in ("exceeded quota", "denied", "terminated"))
    return error.status in (413, 422) or (own_rules and not in_own_namespace)


def _service_of(obj: Json) -> Key | None:
    """Return the key of the Service that an EndpointSlice belongs to. None for another kind."""
    name = obj["metadata"].get("labels", {}).get(SERVICE_LABEL)
    return (obj["metadata"]["namespace"], name) if name else None


class Writer:
    """Reconciles the gateway's objects with the set that `want` was last given."""

    def __init__(
        self,
        api: Api,
        settings: Settings,
        owners: Owners,
        kinds: Iterable[Objects],
        report: Callable[[Problem], None],
    ) -> None:
        self.errors: dict[_Key, str] = {}
        self._api = api
        self._settings = settings
        self._kinds = {each.resource.kind: each for each in kinds}
        self._wanted: dict[_Key, Json] | None = None
        self._origins: dict[_Key, Key] = {}
        self._unwritten: dict[Key, set[_Key]] = {}  # New slices not yet tried, by their Service.
        self._report = report
        self._owners = owners
        self._queue: WorkQueue[tuple[str, str, str, str]] = WorkQueue("gateway")
        for kind, objects in self._kinds.items():
            objects.listen(functools.partial(self._stored_changed, kind))

    def want(self, objects: Iterable[Wanted]) -> None:
        """Queue writes so that `objects` exist, and the gateway's other objects are deleted."""
        before, wanted = self._wanted, {}
        for origin, each in objects:
            wanted[key := (*key_of(each), each["kind"])] = each
            if origin:
                self._origins[key] = origin
        self._wanted = wanted
        if before is None:
            before = {
                (*key_of(each), kind): {}
                for kind, stored in self._kinds.items()
                for each in stored.everything()
                if self._settings.owns(each)
            }
        for key in before.keys() | wanted.keys():
            if before.get(key) != wanted.get(key):
                self._queue.add(self._queue_key(key))
            if key not in before and (service := _service_of(wanted[key])):
                self._unwritten.setdefault(service, set()).add(key)
        self._unwritten = {
            service: left
            for service, keys in self._unwritten.items()
            if (left := {key for key in keys if key in wanted})
        }

    def pause(self) -> None:
        """Write nothing until the next `want`."""
        self._wanted = None
        self._origins.clear()
        self.errors.clear()

    async def run(self) -> None:
        await self._queue.run(self._reconcile, WORKERS)

    def _queue_key(self, key: _Key) -> tuple[str, str, str, str]:
        """Prefix the key with its tenant, so that tenants take turns in the queue.

        An object in the gateway's own namespace counts for the tenant whose Service it is for.
        """
        origin = self._origins.get(key)
        return origin[0] if origin else self._settings.tenant_of(key[0]), *key

    def _stored_changed(self, kind: str, key: Key) -> None:
        """Queue a delayed repair of a changed object, if the gateway wants or owns the object."""
        if self._wanted is not None:
            stored = self._kinds[kind].get(key)
            if (*key, kind) in self._wanted or (stored and self._settings.owns(stored)):
                self._queue.add_after(self._queue_key((*key, kind)), REPAIR_DELAY)

    async def _reconcile(self, queued: tuple[str, str, str, str]) -> None:
        """Apply one wanted object that differs, or delete an owned one that is not wanted."""
        if self._wanted is None:
            return
        key = queued[1:]
        objects = self._kinds[key[2]]
        wanted, stored = self._wanted.get(key), objects.get(key[:2])
        path = objects.resource.at(*key[:2])
        try:
            if wanted and not (stored and self._settings.owns(stored) and matches(stored, wanted)):
                await self._apply(path, wanted, exists=stored is not None)
            elif not wanted and stored and self._settings.owns(stored):
                if self._unwritten_beside(stored):  # One of those may take this slice's place.
                    self._queue.add_after(queued, SUCCESSOR_POLL)
                    return
                await self._api.delete(path, uid=stored["metadata"]["uid"])
        except KubeError as error:
            self._failed(key, error)
            raise
        finally:
            if wanted:
                self._unwritten_beside(wanted).discard(key)
        self.errors.pop(key, None)
        if key not in (self._wanted or {}):
            self._origins.pop(key, None)

    def _unwritten_beside(self, obj: Json) -> set[_Key]:
        """Return the new slices of the same Service that are still to be written."""
        service = _service_of(obj)
        return self._unwritten.get(service, set()) if service else set()

    def _failed(self, key: _Key, error: KubeError) -> None:
        """Report a failed write: as an event if a tenant caused it, or else in `errors`."""
        cause = f"cannot write the {key[2]} {key[0]}/{key[1]}: {error}"
        origin = self._origins.get(key)
        if origin and is_tenant_error(error, in_own_namespace=key[0] == self._settings.namespace):
            self.errors.pop(key, None)
            self._report(problems.endpoint_not_carried(origin, f"the gateway {cause}".rstrip(".")))
        elif not isinstance(error, ApiError) or error.status != 409:
            self.errors[key] = cause

    async def _apply(self, path: str, wanted: Json, *, exists: bool) -> None:
        """Apply an object with the gateway's labels and owner.

        A Service asks for its preferred ClusterIP only when it is created, and takes any other if
        that is refused. A nameserver's Service always asks for its own.
        """
        meta = wanted["metadata"]
        labels = meta.get("labels", {}) | self._settings.labels
        owners = [await self._owners.reference(meta["namespace"])]
        body = wanted | {"metadata": meta | {"labels": labels, "ownerReferences": owners}}
        if "clusterIP" in body.get("spec", {}) and nameserver.LABEL not in labels:
            try:
                if not exists:
                    await self._api.apply(path, body)
                    return
            except ApiError as error:
                if error.status != 422:  # The address is taken, or outside this cluster's range.
                    raise
            body["spec"] = {k: v for k, v in body["spec"].items() if k != "clusterIP"}
        await self._api.apply(path, body)
