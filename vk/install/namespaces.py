"""Checks the provider's namespaces before a command changes anything. The agent makes them."""

from collections.abc import Iterable

from vk.agent import rules
from vk.daemon import finalizers
from vk.errors import VkError
from vk.install import waiting
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, ROLE_BINDINGS, Json
from vk.kube.status import deleting
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, Peering
from vk.peering.terms import Terms

DELETION_WAIT = 90.0  # For a namespace that is being deleted, as after `vk unpeer`.


async def check(provider: Api, peering: Peering) -> dict[str, Json | None]:
    """Raise VkError if a mapped namespace is another peering's. Return each, or None if missing."""

    async def one(local: str) -> tuple[str, Json | None]:
        """Read the provider's namespace for `local`. Raises VkError if it may not be used."""
        remote = peering.namespaces[local]
        namespace = await provider.find(NAMESPACES.named(remote))
        if namespace is None or deleting(namespace) or peering.owns(namespace):
            return remote, namespace
        remedy = f"Choose another with --offload {local}=REMOTE."
        if problem := rules.refusal(namespace, peering, Terms()):
            raise VkError(f"{problem.message}. {remedy}")
        if tenant := await _other_tenant(provider, peering, remote):
            raise VkError(
                f"another peering, {tenant}, uses the provider's namespace {remote}, and each "
                f"could read the other's Secrets. {remedy}"
            )
        return remote, namespace

    return dict(await parallel.each(one, peering.namespaces))


async def _other_tenant(provider: Api, peering: Peering, namespace: str) -> str | None:
    """Return the name of another peering with objects in a namespace that has no labels."""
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
        """Name the namespaces still terminating. In the provider, remove vk's finalizers there."""
        found = await parallel.each(lambda name: side.api.find(NAMESPACES.named(name)), left)
        left[:] = [each["metadata"]["name"] for each in found if each and deleting(each)]
        if side.is_provider:
            # With no vk running, its finalizer would block the deletion.
            await finalizers.strip_in(side.api, side.selector, left)
        return left

    if stuck := await waiting.until_none(terminating, DELETION_WAIT):
        raise VkError(
            f"the {side.api.role}'s namespace {stuck[0]} is still being deleted. "
            f"`kubectl describe namespace {stuck[0]}` says what holds it."
        )


async def stored_level(provider: PeeringSide) -> str | None:
    """Return the --pod-security that a release without an agent has left on its namespaces."""
    found = await provider.items(NAMESPACES, provider.selector)
    return next(filter(None, (annotations_of(e).get(rules.STORED_LEVEL) for e in found)), None)


async def drop_stored_level(provider: PeeringSide) -> None:
    """Remove the `stored_level` from the namespaces, so that the agent sets the default level."""
    patch = {"metadata": {"annotations": rules.without_stored_level()}}
    for each in await provider.items(NAMESPACES, provider.selector):
        if rules.STORED_LEVEL in annotations_of(each):
            await provider.api.patch(NAMESPACES.of(each), patch)
