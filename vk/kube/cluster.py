"""What a cluster says about itself."""

import asyncio

from vk.errors import VkError, flag_prefix
from vk.kube.api import TIMEOUT, Api
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import ApiError, Unreachable
from vk.kube.resources import NAMESPACES

REACH_TIMEOUT = 10.0
TRIES, TRY_TIMEOUT = 2, 4.0  # A new pod's network may take a moment to work.


async def cluster_id(api: Api, timeout: float = TIMEOUT) -> str:
    """Return the UID of kube-system, which lasts as long as the cluster."""
    return str((await api.get(NAMESPACES.named("kube-system"), timeout=timeout))["metadata"]["uid"])


async def version(api: Api, timeout: float = TIMEOUT) -> str:
    """Return the cluster's version, such as v1.34.3+k3s1."""
    return str((await api.get("/version", timeout=timeout)).get("gitVersion", ""))


def distro_of(git_version: str) -> str:
    build = git_version.partition("+")[2]
    return next((name for name in ("k3s", "rke2") if build.startswith(name)), "kubernetes")


def credential_flags(api: Api) -> str:
    """Name the flags that choose this cluster's credentials, for an error message."""
    prefix = flag_prefix(api.role)
    return f"{prefix}kubeconfig or {prefix}context"


async def reach(api: Api) -> str:
    """Return the cluster's version, or raise a VkError that tells the user what to check."""
    try:
        return await version(api, REACH_TIMEOUT)
    except Unreachable as error:
        raise VkError(
            f"{error}. Check that it is up, or choose another with {credential_flags(api)}."
        ) from None
    except ApiError as error:
        problem = "rejects these credentials" if error.status == 401 else f"answered {error.status}"
        raise VkError(
            f"the {api.role} at {api.server} {problem}. "
            f"Check that kubectl works with it, or choose another with {credential_flags(api)}."
        ) from None


async def why_unreachable(access: ClusterAccess) -> str | None:
    """Say why no server with the right certificate answers at this address, or return None."""
    async with Api(access) as api:
        for tries_left in reversed(range(TRIES)):
            try:
                await api.read("GET", "/version", timeout=TRY_TIMEOUT)
            except Unreachable as error:
                cause = error.cause
                await asyncio.sleep(tries_left)
                continue
            except ApiError:
                pass  # It takes no anonymous requests, but it has answered.
            return None
    return cause
