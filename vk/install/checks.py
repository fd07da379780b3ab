"""Whether a cluster can be used with these credentials. Each check raises VkError."""

import re
from collections.abc import Iterable

from vk.errors import VkError, listed
from vk.install import reviews
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import Json

OLDEST = (1, 29)


def check_version(role: str, version: str) -> str:
    """The version in plain numbers, unless it is too old."""
    match = re.match(r"v?((\d+)\.(\d+)\.\d+)", version)
    if not match or (int(match[2]), int(match[3])) < OLDEST:
        raise VkError(
            f"the {role} runs Kubernetes {version or 'of an unknown version'}, and vk needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later. Upgrade it first."
        )
    return match[1]


async def rights(api: Api, rules: Iterable[Json], namespace: str | None = None) -> None:
    """The caller may do all that `rules` allow."""
    if missing := await reviews.lacking(api, reviews.rights_in(rules), namespace):
        raise _lacks(api, namespace, missing)


async def rights_in_each(api: Api, rules: Iterable[Json], namespaces: Iterable[str]) -> None:
    if found := await reviews.first_lacking(api, reviews.rights_in(rules), namespaces):
        raise _lacks(api, *found)


def _lacks(api: Api, namespace: str | None, missing: list[reviews.Right]) -> VkError:
    where = f" in the namespace {namespace}" if namespace else ""
    return VkError(
        f"the {api.role}'s user lacks permission to {listed(map(str, missing))}{where}. "
        f"Grant that, or choose an admin's credentials with {cluster.credential_flags(api)}."
    )
