"""The provider's namespaces of a peering."""

from collections.abc import Iterable

from vk.errors import VkError
from vk.install import finalizers, pod_security, waiting
from vk.install.pod_security import CHOSEN, ENFORCE
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, ROLE_BINDINGS, Json
from vk.kube.status import deleting
from vk.peering.layout import PeeringSide, annotations_of, labels_of
from vk.peering.names import CONSUMER_LABEL, CREATED_LABEL, PEERING_LABEL, Peering

DELETION_WAIT = 90.0  # For a namespace that is being deleted, as after `vk unpeer`.


async def check(provider: Api, peering: Peering) -> dict[str, Json | None]:
    """Each mapped namespace as it is now. Raises VkError if one is somebody else's."""

    async def one(local: str) -> tuple[str, Json | None]:
        remote = peering.namespaces[local]
        namespace = await provider.find(NAMESPACES.named(remote))
        if namespace is None or deleting(namespace) or peering.owns(namespace):
            return remote, namespace
        if owner := labels_of(namespace).get(PEERING_LABEL):
            whose = "another consumer" if owner == peering.name else f"the peering {owner}"
            raise VkError(
                f"the provider's namespace {remote} belongs to {whose}. "
                f"Choose another with --offload {local}=REMOTE."
            )
        if tenant := await _other_tenant(provider, peering, remote):
            raise VkError(
                f"another peering, {tenant}, uses the provider's namespace {remote}, and each "
                f"could read the other's Secrets. Choose another with --offload {local}=REMOTE."
            )
        return remote, namespace

    return dict(await parallel.each(one, peering.namespaces))


async def _other_tenant(provider: Api, peering: Peering, namespace: str) -> str | None:
    """Another peering that has objects there. A namespace that vk did not make has no label."""
    for resource in (ROLE_BINDINGS, CONFIG_MAPS):
        try:
            found = await provider.items(resource.at(namespace), {"labelSelector": CONSUMER_LABEL})
        except ApiError as error:
            if error.status != 403:
                raise
            continue
        for obj in found:
            if not peering.owns(obj):
                return str(obj["metadata"]["labels"].get(PEERING_LABEL, "unnamed"))
        if found:  # The peering has rights here, so it could have labelled a ConfigMap itself.
            break
    return None


async def wait_for_deletions(side: PeeringSide, names: Iterable[str]) -> None:
    """Wait until none of these namespaces is being deleted. Raises VkError."""
    left = list(names)

    async def terminating() -> list[str]:
        found = await parallel.each(lambda name: side.api.find(NAMESPACES.named(name)), left)
        left[:] = [each["metadata"]["name"] for each in found if each and deleting(each)]
        if side.is_provider:
            await finalizers.strip_in(side, left)  # vk's finalizer would block the deletion.
        return left

    if stuck := await waiting.until_none(terminating, DELETION_WAIT):
        raise VkError(
            f"the {side.api.role}'s namespace {stuck[0]} is still being deleted. "
            f"`kubectl describe namespace {stuck[0]}` says what holds it."
        )


async def ensure(
    provider: Api, peering: Peering, chosen: str | None = None, *, only_new: bool = False
) -> None:
    """Create what is missing. A namespace that was there before is left exactly as it is.

    Those that vk makes get a Pod Security level as they are created: `chosen`, or the default.
    With `only_new`, those that have a level keep it.
    """
    found = await check(provider, peering)
    ours = [name for name, each in found.items() if each is None or peering.owns(each)]
    due = [name for name in ours if chosen or pod_security.needs_default(found[name])]
    due = [name for name in due if not only_new or ENFORCE not in labels_of(found[name])]
    if not due:
        return
    level = chosen or await pod_security.default_level(provider, peering.name, peering.consumer_id)

    async def label(name: str) -> None:
        namespace = found[name]
        if namespace is None:
            labels = {**peering.labels, CREATED_LABEL: "true", ENFORCE: level}
            marks = {"labels": labels, "annotations": {CHOSEN: chosen} if chosen else {}}
            await provider.create(NAMESPACES.at(), NAMESPACES.new({"name": name, **marks}))
            return
        current = labels_of(namespace).get(ENFORCE), annotations_of(namespace).get(CHOSEN)
        if current != (level, chosen):
            patch = {"labels": {ENFORCE: level}, "annotations": {CHOSEN: chosen}}
            await provider.patch(NAMESPACES.named(name), {"metadata": patch})

    await parallel.each(label, due)
