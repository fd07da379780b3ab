"""Which kinds of object a cluster can hold in a namespace."""

from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.resources import Resource

# The metrics APIs are skipped: they store nothing, and often do not answer.
_METRICS = "metrics.k8s.io"


async def namespaced_resources(api: Api) -> list[Resource]:
    """Return the resources, custom ones included, that are deleted with their namespace.

    Raises KubeError if an API group does not answer.
    """
    groups = [g for g in (await api.get("/apis"))["groups"] if not g["name"].endswith(_METRICS)]
    versions = ["v1", *(each["groupVersion"] for group in groups for each in group["versions"])]
    paths = [f"/apis/{version}" if "/" in version else "/api/v1" for version in versions]
    found: dict[tuple[str, str], Resource] = {}
    for version, listed in zip(versions, await parallel.each(api.get, paths), strict=True):
        for each in listed.get("resources") or []:
            if each["namespaced"] and {"list", "delete"} <= set(each.get("verbs") or ()):
                key = version.rpartition("/")[0], each["name"]
                found.setdefault(key, Resource(version, each["kind"], each["name"]))
    return list(found.values())
