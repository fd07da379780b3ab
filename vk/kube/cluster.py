"""What a cluster says about itself."""

from vk.kube.api import TIMEOUT, Api
from vk.kube.resources import NAMESPACES


async def cluster_id(api: Api, timeout: float = TIMEOUT) -> str:
    """The UID of kube-system, which lasts as long as the cluster."""
    return str((await api.get(NAMESPACES.named("kube-system"), timeout=timeout))["metadata"]["uid"])


async def version(api: Api, timeout: float = TIMEOUT) -> str:
    """Such as v1.34.3+k3s1."""
    return str((await api.get("/version", timeout=timeout)).get("gitVersion", ""))


def distro_of(git_version: str) -> str:
    build = git_version.partition("+")[2]
    return next((name for name in ("k3s", "rke2") if build.startswith(name)), "kubernetes")
