"""The data that outlives a peering: listing it, and deleting it for --delete-volumes."""

from collections.abc import Awaitable, Collection, Container, Mapping
from dataclasses import dataclass

from vk.errors import VkError
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import CLAIMS, VOLUMES, Json
from vk.kube.status import deleting
from vk.peering import dynamic
from vk.peering.layout import PeeringSide, full_name
from vk.peering.names import PEERING_LABEL, Peering
from vk.reflect.volumes import migration, objects
from vk.reflect.volumes.objects import CLAIM_OF, READ_ONLY, SHARED, Backing

FOR_A_GUEST = "The provider's admin can delete them, and a new invitation of that guest finds them"


@dataclass(frozen=True)
class Data:
    """A peering's volumes and claims, from whichever clusters were listed."""

    volumes: list[tuple[Json, Backing]]  # The consumer's PersistentVolumes.
    claims: list[Json]  # Those that vk made in the provider.

    def __bool__(self) -> bool:
        return bool(self.volumes or self.claims)

    def deletable(self) -> "Data":
        """Return what --delete-volumes deletes: all but data that is retained or shared."""
        retained = {
            backing.place
            for volume, backing in self.volumes
            if volume["spec"]["persistentVolumeReclaimPolicy"] != "Delete" and not backing.shared
        }
        claims = [c for c in self.claims if key_of(c) not in retained and not objects.is_shared(c)]
        places = set(map(key_of, claims))
        # A volume whose claim was not found stays, as this may be the wrong provider.
        return Data([(v, b) for v, b in self.volumes if b.shared or b.place in places], claims)

    def lines(self, except_in: Container[str] = ()) -> list[str]:
        """Return a line for each of the provider's claims, apart from those in these namespaces."""
        users = {key_of(claim): "" for claim in self.claims}
        for volume, backing in self.volumes:
            if not backing.shared:
                holder = "/".join(objects.holder_of(volume)[0]).strip("/") or "no claim"
                users[backing.place] = f" (volume {volume['metadata']['name']} of {holder})"
        return [
            f"  {'/'.join(place)}{users[place]}"
            for place in sorted(users)
            if place[0] not in except_in
        ]


async def find(consumer: PeeringSide | None, provider: PeeringSide | None, *, strict: bool) -> Data:
    """List the peering's volumes in the consumer, and its claims in the provider.

    Unless `strict`, a 403 counts as none: an admin who may not list them has made none.
    """
    volumes, claims = [], []
    if consumer:
        for volume in await _items(consumer.api.items(VOLUMES.at()), strict=strict):
            # A deleted volume stays in use for as long as its claim does.
            going = deleting(volume) and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            if (backing := objects.backing_of(volume, consumer.name)) and not going:
                volumes.append((volume, backing))
    if provider:
        made = await _items(provider.items(CLAIMS, _selector(provider.name)), strict=strict)
        claims = [each for each in made if _was_made_for(each, provider) and not deleting(each)]
    return Data(volumes, claims)


def _selector(name: str) -> str:
    """Return the label selector for the provider's claims that vk made under this peering name."""
    return f"{PEERING_LABEL}={name},{CLAIM_OF}"


def _was_made_for(claim: Json, provider: PeeringSide) -> bool:
    return objects.is_labelled(claim, Peering(provider.name, provider.consumer_id, {}))


async def has_claims_in(provider: PeeringSide, namespace: str) -> bool:
    """Whether the namespace has a claim that vk made for the peering, other than a deleted one."""
    claims = await provider.api.items(CLAIMS.at(namespace))
    return any(_was_made_for(each, provider) and not deleting(each) for each in claims)


async def delete(data: Data, consumer: Api | None, provider: Api) -> None:
    """Delete the volumes and claims. The provider's go last, so that a rerun finds the rest."""
    if consumer:
        await parallel.each(lambda each: _delete_volume(consumer, each[0]), data.volumes)
    await parallel.each(
        lambda claim: provider.delete(CLAIMS.of(claim), uid=claim["metadata"]["uid"]), data.claims
    )


async def _delete_volume(consumer: Api, volume: Json) -> None:
    """Delete the consumer's PersistentVolume, and first the claim that is bound to it."""
    place, uid = objects.holder_of(volume)
    claim = await consumer.find(CLAIMS.at(*place)) if uid else None
    if claim and objects.is_bound(volume, claim):
        await consumer.delete(CLAIMS.of(claim), uid=uid)
    await consumer.delete(VOLUMES.of(volume), uid=volume["metadata"]["uid"])


def kept_notes(data: Data, way_out: str) -> list[str]:
    """Return a note that lists the data which stays, if there is any, and ends with `way_out`."""
    if not (lines := data.lines()):
        return []
    return ["\n".join(["These claims stay in the provider, with their data:", *lines, way_out])]


def after_unpeer(name: str, *, deleted: bool) -> str:
    """Tell the provider's admin what to do with kept data. `deleted` is --delete-volumes."""
    if deleted:
        return "--delete-volumes leaves a claim that is retained, shared or out of its reach"
    return (
        f"Peering again with --volumes finds them. `vk unpeer {name} --delete-volumes` deletes them"
    )


def deleted_notes(data: Data) -> list[str]:
    names = ", ".join(map(full_name, data.claims))
    return [f"Deleted from the provider, with their data: {names}"] if names else []


async def stranded(
    consumer: PeeringSide, provider: PeeringSide, served: Container[str]
) -> list[str]:
    """Warn of claims that no pod can mount, as they are outside the namespaces `served`."""
    if not (lines := (await find(consumer, provider, strict=False)).lines(served)):
        return []
    head = (
        "these claims stay in the provider with their data, but no new pod can mount them until "
        "the peering has --volumes and their namespace again:"
    )
    return ["\n".join([head, *lines])]


async def refuse_leaving_counterparts(consumer: PeeringSide, named: Mapping[str, str]) -> None:
    """Refuse to map a namespace by name away from the counterpart that has its claims' data.

    `named` gives the provider's namespace for each that is to be offloaded by name.
    """
    for volume, backing in (await find(consumer, None, strict=False)).volumes:
        (namespace, claim), remote = objects.holder_of(volume)[0], backing.place[0]
        is_bound = volume["status"].get("phase") == "Bound"
        is_moved = named.get(namespace, remote) != remote
        if is_bound and is_moved and dynamic.is_counterpart_name(None, remote):
            raise VkError(
                f"the claim {namespace}/{claim} has its data in the provider's namespace {remote}. "
                f"Offload its namespace as {namespace}={remote}, or delete its claims first."
            )


async def to_relabel(
    consumer: PeeringSide, provider: PeeringSide, served: Collection[str]
) -> list[str]:
    """List the claims in the provider's namespaces `served` that a new vk relabels writable."""
    offered = await _items(provider.items(CLAIMS, f"{SHARED}={READ_ONLY}"), strict=False)
    claims = {key_of(claim): claim for claim in offered}
    relabelled = {
        str(backing)
        for volume, backing in (await find(consumer, None, strict=False)).volumes
        if backing.place[0] in served and migration.relabels(volume, claims.get(backing.place))
    }
    return sorted(relabelled)


async def _items(listing: Awaitable[list[Json]], *, strict: bool) -> list[Json]:
    """Await the list. Unless `strict`, a 403 counts as an empty list."""
    try:
        return await listing
    except ApiError as error:
        if strict or error.status != 403:
            raise
        return []
