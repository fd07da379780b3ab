"""Whether a cluster can be used with these credentials. Each check raises VkError."""

import re
from collections.abc import Iterable

from vk.errors import VkError
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.errors import ApiError, Unreachable
from vk.kube.resources import Json
from vk.peering import reviews

OLDEST = (1, 29)
REACH_TIMEOUT = 10.0
MAX_LISTED = 8


def listed(items: Iterable[str]) -> str:
    """The first few, and how many more there are."""
    names = list(items)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def _flags(api: Api) -> str:
    prefix = "--remote-" if api.role == "provider" else "--"
    return f"{prefix}kubeconfig or {prefix}context"


async def reach(api: Api) -> str:
    """The cluster's version."""
    try:
        return await cluster.version(api, REACH_TIMEOUT)
    except Unreachable as error:
        raise VkError(
            f"{error}. Check that it is up, or choose another with {_flags(api)}."
        ) from None
    except ApiError as error:
        problem = "rejects these credentials" if error.status == 401 else f"answered {error.status}"
        raise VkError(
            f"the {api.role} at {api.server} {problem}. "
            f"Check that kubectl works with it, or choose another with {_flags(api)}."
        ) from None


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
        f"Grant that, or choose an admin's credentials with {_flags(api)}."
    )
