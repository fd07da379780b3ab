"""Creates objects in the provider, and checks that its admission has left vk's marks on them.

An object without vk's labels is in no watch, and one without its annotations belongs to no pod.
Either would stay for ever, so what was really stored is checked. So are the gate and the finalizer
of a pod that runs once, without which it could run twice.
"""

import time

from vk.copies import marks
from vk.copies.marks import Held
from vk.kube.api import STRATEGIC, Api
from vk.kube.cache import Key
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json, Resource
from vk.peering.names import FINALIZER

# A webhook may take 30 s, and only the API server's answer after that names it.
CREATE_TIMEOUT = 40.0
# How long one dry run vouches for a namespace's admission, so that a burst of Jobs needs only one.
GATE_TRUSTED = 10.0


class Creator:
    """Creates the provider's objects of one kind, and makes sure that vk's marks stay on them."""

    def __init__(self, provider: Api, resource: Resource) -> None:
        self._provider = provider
        self._resource = resource
        self._stripping: set[str] = set()  # Namespaces in which the marks could not be put back.
        self._keeps_gate: dict[str, float] = {}  # By namespace: when its last dry run expires.

    async def create(self, wanted: Json) -> Json | None:
        """Create `wanted` and return the stored object, or None if the name is taken.

        Raises Held if the provider's admission removes vk's marks.
        """
        remote = wanted["metadata"]["namespace"]
        # A pod that loses its gate starts at once, so a dry run must show that it stays.
        untried = _is_gated(wanted) and time.monotonic() > self._keeps_gate.get(remote, 0.0)
        if untried or remote in self._stripping:
            # A dry run, or each retry would start a pod and delete it again.
            trial = await create_if_absent(self._provider, self._resource, wanted, dry_run=True)
            if trial is None:
                return None
            if _lost_gate(trial, wanted) or (remote in self._stripping and _lost(trial, wanted)):
                raise self._stripped(wanted, trial)
            self._stripping.discard(remote)
            if untried:
                self._keeps_gate[remote] = time.monotonic() + GATE_TRUSTED
        stored = await create_if_absent(self._provider, self._resource, wanted)
        return stored and await self.keep_marked(stored, wanted)

    async def keep_marked(self, stored: Json, wanted: Json) -> Json:
        """Put back the marks of `wanted` that `stored` lacks, and return the updated object.

        If the marks do not stay, delete the object and raise Held. A pod that has lost its
        scheduling gate is kept either way.
        """
        stored = await self.mark(stored, wanted)
        if _lost_gate(stored, wanted):
            # It may have started, so it stays: a new copy would do its work again.
            self._keeps_gate.pop(wanted["metadata"]["namespace"], None)
            return stored
        if not _lost(stored, wanted):
            return stored
        self._stripping.add(wanted["metadata"]["namespace"])
        await self._provider.delete(self._resource.of(stored), uid=stored["metadata"]["uid"])
        if marks.has_finalizer(stored):
            await remove_finalizer(self._provider, stored)
        raise self._stripped(wanted, stored)

    async def mark(self, stored: Json, wanted: Json) -> Json:
        """Try to put back the marks that `stored` lacks, and return the object as it then is."""
        if not _lost(stored, wanted):
            return stored
        meta: Json = {"uid": stored["metadata"]["uid"], **marks.lacking(stored, wanted)}
        if marks.has_finalizer(wanted):
            meta["finalizers"] = [FINALIZER]  # A strategic patch adds it to the others.
        try:
            path = self._resource.of(stored)
            return await self._provider.patch(path, {"metadata": meta}, STRATEGIC)
        except ApiError as error:
            if not is_refusal(error):
                raise
            return stored

    def _stripped(self, wanted: Json, stored: Json) -> Held:
        """Build the error that names the marks which the provider's admission removed."""
        keys = _lost(stored, wanted) + [marks.GATE] * _lost_gate(stored, wanted)
        return Held(
            "ProviderRefused",
            f"The provider's admission removes or changes {', '.join(keys)} on the "
            f"{self._resource.kind} {wanted['metadata']['name']}, and vk would lose track of it. "
            "Make its webhook or policy keep the labels, annotations, finalizers and scheduling "
            "gates that start with vk/.",
        )


def _lost(stored: Json, wanted: Json) -> list[str]:
    """Return the keys of vk's labels, annotations and finalizer that `stored` has lost."""
    keys = sorted(key for pairs in marks.lacking(stored, wanted).values() for key in pairs)
    return keys + [FINALIZER] * (marks.has_finalizer(wanted) and not marks.has_finalizer(stored))


def _is_gated(obj: Json) -> bool:
    return "spec" in obj and marks.gated(obj)


def _lost_gate(stored: Json, wanted: Json) -> bool:
    return _is_gated(wanted) and not _is_gated(stored)


def is_refusal(error: ApiError) -> bool:
    """Whether the cluster rejected the request, as opposed to failing temporarily."""
    if error.status == 500:
        return "webhook" in error.message
    return error.status < 500 and error.status not in (408, 409, 429)


def clash(resource: Resource, key: Key) -> Held:
    """Build the error for a name that is taken by a provider's object that vk did not make."""
    return Held(
        "NameClash",
        f"The provider has a {resource.kind} {'/'.join(key)} that is not this peering's copy, "
        "and vk leaves it alone. Rename one of the two.",
    )


async def create_if_absent(
    api: Api, resource: Resource, obj: Json, *, dry_run: bool = False
) -> Json | None:
    """Create `obj` and return the stored object, or None if the name is taken."""
    params = {"dryRun": "All"} if dry_run else None
    try:
        return await api.create(
            resource.at(obj["metadata"]["namespace"]), obj, params=params, timeout=CREATE_TIMEOUT
        )
    except ApiError as error:
        if error.reason == "AlreadyExists":
            return None
        raise


async def remove_finalizer(provider: Api, copy: Json) -> None:
    """Remove vk's finalizer from a pod's copy. A copy that is already gone is no error."""
    meta = {"uid": copy["metadata"]["uid"], "$deleteFromPrimitiveList/finalizers": [FINALIZER]}
    try:
        await provider.patch(PODS.of(copy), {"metadata": meta}, STRATEGIC)
    except ApiError as error:
        if error.status != 404:
            raise
