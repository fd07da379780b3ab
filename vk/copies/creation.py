"""Creating objects in the provider, whose admission may change them on the way in.

An object without vk's labels is in no watch, and one without its annotations belongs to no pod.
Either would stay for ever, so what was really stored is checked.
"""

from vk.copies import marks
from vk.copies.marks import Held
from vk.kube.api import MERGE, STRATEGIC, Api
from vk.kube.cache import Key
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json, Resource
from vk.names import FINALIZER

# A webhook may take 30 s, and only the API server's answer after that names it.
CREATE_TIMEOUT = 40.0


class Creator:
    """Creates the objects of one kind."""

    def __init__(self, provider: Api, resource: Resource) -> None:
        self._provider = provider
        self._resource = resource
        self._stripping: set[str] = set()  # Namespaces in which the marks could not be put back.

    async def create(self, wanted: Json) -> Json | None:
        """What was stored, or None if the name is taken. Raises Held if it cannot be marked."""
        remote = wanted["metadata"]["namespace"]
        if remote in self._stripping:
            # A dry run, or each retry would start a pod and delete it again.
            trial = await create_if_absent(self._provider, self._resource, wanted, dry_run=True)
            if trial and marks.lacking(trial, wanted):
                raise self._stripped(wanted, trial)
            self._stripping.discard(remote)
        stored = await create_if_absent(self._provider, self._resource, wanted)
        return stored and await self.keep_marked(stored, wanted)

    async def keep_marked(self, stored: Json, wanted: Json) -> Json:
        """`stored`, with the marks of `wanted`. If that fails, deletes it and raises Held."""
        stored = await self.mark(stored, wanted)
        if not marks.lacking(stored, wanted):
            return stored
        self._stripping.add(wanted["metadata"]["namespace"])
        await self._provider.delete(self._resource.of(stored), uid=stored["metadata"]["uid"])
        if marks.has_finalizer(stored):
            await remove_finalizer(self._provider, stored)
        raise self._stripped(wanted, stored)

    async def mark(self, stored: Json, wanted: Json) -> Json:
        """Try to put back the marks that `stored` lacks. Returns it as it is afterwards."""
        if not (lacking := marks.lacking(stored, wanted)):
            return stored
        patch = {"metadata": {"uid": stored["metadata"]["uid"], **lacking}}
        try:
            return await self._provider.patch(self._resource.of(stored), patch, MERGE)
        except ApiError as error:
            if not is_refusal(error):
                raise
            return stored

    def _stripped(self, wanted: Json, stored: Json) -> Held:
        keys = sorted(key for pairs in marks.lacking(stored, wanted).values() for key in pairs)
        return Held(
            "ProviderRefused",
            f"The provider's admission removes or changes {', '.join(keys)} on the "
            f"{self._resource.kind} {wanted['metadata']['name']}, and vk would lose track of it. "
            "Make its webhook or policy keep the labels and annotations that start with vk/.",
        )


def is_refusal(error: ApiError) -> bool:
    """Whether the cluster said no, as against a failure that will pass."""
    if error.status == 500:
        return "webhook" in error.message
    return error.status < 500 and error.status not in (408, 409, 429)


def clash(resource: Resource, key: Key) -> Held:
    return Held(
        "NameClash",
        f"The provider has a {resource.kind} {'/'.join(key)} that is not this peering's copy, "
        "and vk leaves it alone. Rename one of the two.",
    )


async def create_if_absent(
    api: Api, resource: Resource, obj: Json, *, dry_run: bool = False
) -> Json | None:
    """None if the name is taken."""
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
    meta = {"uid": copy["metadata"]["uid"], "$deleteFromPrimitiveList/finalizers": [FINALIZER]}
    try:
        await provider.patch(PODS.of(copy), {"metadata": meta}, STRATEGIC)
    except ApiError as error:
        if error.status != 404:
            raise
