"""Puts a provider's release, and the namespaces that vk made for it, back as they were.

`helm rollback` will not do: it needs the helm that has just failed, and knows nothing of those
namespaces.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from vk.errors import VkError, listed
from vk.install import helm, namespaces, sweep
from vk.install.rollout import DEPLOYMENTS
from vk.kube import parallel
from vk.kube.errors import KubeError
from vk.kube.resources import (
    BUDGETS,
    CONFIG_MAPS,
    NAMESPACES,
    ROLE_BINDINGS,
    ROLES,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
    Json,
    Resource,
)
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.layout import PeeringSide, annotations_of

Step = Callable[[], Awaitable[Any]]
Snapshot = dict[str, tuple[Resource, Json]]  # By each object's path.

# A guest can forge Helm's marks on most of these, but the chart makes them in its own namespace.
_AT_HOME = (SERVICE_ACCOUNTS, SECRETS, CONFIG_MAPS, SERVICES, BUDGETS, DEPLOYMENTS)
_ANYWHERE = (ROLE_BINDINGS, ROLES, *sweep.CLUSTER_WIDE, sweep.POLICIES, *sweep.OPTIONAL)


@contextlib.asynccontextmanager
async def on_failure(provider: PeeringSide) -> AsyncIterator[list[Step]]:
    """Undo the block's changes if it fails or is interrupted.

    The block adds to the yielded list a step that undoes each change outside the release.
    """
    before = await _snapshot(provider)
    steps: list[Step] = [functools.partial(_restore, provider, before)]
    try:
        yield steps
    except BaseException as error:
        if problems := await _attempt(steps[::-1]):
            cause = str(error) or "the command was interrupted."
            raise VkError(
                f"{cause}\nNot all could be put back: {problems[0]}\nRun this again."
            ) from None
        raise


async def _attempt(steps: list[Step]) -> list[str]:
    """Run every step, and return the errors."""
    problems = []
    for step in steps:
        try:
            await step()
        except VkError as error:
            problems.append(str(error))
    return problems


async def _snapshot(side: PeeringSide) -> Snapshot:
    home = side.release_namespace

    async def of_release(resource: Resource) -> list[tuple[Resource, Json]]:
        if resource in _AT_HOME:
            found = await side.api.items(resource.at(home))
        else:
            found = await sweep.find(side, resource)
        return [
            (resource, e) for e in found if annotations_of(e).get(layout.HELM_NAMESPACE) == home
        ]

    lists = await parallel.each(of_release, (*_ANYWHERE, *_AT_HOME))
    lists.append([(SECRETS, each) for each in await helm.revisions(side.api, home, side.name)])
    lists.append([(NAMESPACES, each) for each in await sweep.find(side, NAMESPACES)])
    return {kind.of(obj): (kind, obj) for each in lists for kind, obj in each if not deleting(obj)}


async def _restore(side: PeeringSide, before: Snapshot) -> None:
    api, now = side.api, await _snapshot(side)
    steps: list[Step] = [
        functools.partial(api.delete, path, uid=obj["metadata"]["uid"])
        for path, (_, obj) in now.items()
        if path not in before
    ]
    for path, (kind, obj) in before.items():
        wanted = as_new(kind, obj)
        if path in now and as_new(*now[path]) != wanted:
            steps.append(functools.partial(_replace, side, path, wanted))
        elif path not in now and kind is not NAMESPACES:
            collection = kind.at(obj["metadata"].get("namespace"))
            steps.append(functools.partial(api.create, collection, wanted))
    if problems := await _attempt(steps):
        raise VkError(listed(problems))
    made = [
        o["metadata"]["name"] for p, (k, o) in now.items() if k is NAMESPACES and p not in before
    ]
    with contextlib.suppress(VkError):  # The cluster finishes deleting them anyway.
        await namespaces.wait_for_deletions(side, made)


async def _replace(side: PeeringSide, path: str, wanted: Json) -> None:
    """Replace the object, and try once more if a controller writes its status in between."""

    async def attempt() -> None:
        version = (await side.api.get(path))["metadata"]["resourceVersion"]
        metadata = wanted["metadata"] | {"resourceVersion": version}
        await side.api.replace(path, wanted | {"metadata": metadata})

    try:
        await attempt()
    except KubeError:
        await attempt()


def as_new(kind: Resource, obj: Json) -> Json:
    """Return a stored object without what the server added, so that it can be written again."""
    kept = ("namespace", "name", "labels", "annotations", "finalizers", "ownerReferences")
    metadata = {key: value for key, value in obj["metadata"].items() if key in kept}
    return {key: value for key, value in obj.items() if key != "status"} | kind.new(metadata)
