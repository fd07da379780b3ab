"""Reads what a guest's terms depend on: the provider's addresses and classes, and what is in use.

Nothing here changes the cluster. Each function raises KubeError.
"""

import ipaddress
from collections.abc import Iterable, Mapping

from vk.install import addresses, guest_quota, guest_ranges, sweep
from vk.install.guest_quota import Contents
from vk.kube import discovery, parallel
from vk.kube.api import Api
from vk.kube.dial import split_url
from vk.kube.errors import KubeError
from vk.kube.resources import CLAIMS, NODES, PODS, SERVICES, Json, Resource
from vk.kube.status import condition
from vk.peering.layout import annotations_of

SERVICE_RANGES = Resource("networking.k8s.io/v1", "ServiceCIDR", "servicecidrs")  # From 1.33.
_DEFAULT_CLASS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)
_DNS_NAMESPACES = ("kube-system", "openshift-dns")
_DNS_PORT = 53
KUBELETS_ASKED, KUBELET_TIMEOUT = 5, 5.0  # A cluster's kubelets agree, but one may be away.


async def provider_values(api: Api, nodes: list[Json], classes: list[Json], earlier: Json) -> Json:
    """Find the provider's address ranges, DNS addresses and default StorageClasses.

    Returns the values under `invitation.provider`. The `earlier` DNS addresses stay if no kubelet
    answers.
    """
    members, dns = set(), []
    async for page in api.pages(PODS.at()):
        for pod in page["items"] or []:
            if not pod["spec"].get("hostNetwork"):
                members |= {each["ip"] for each in pod["status"].get("podIPs") or []}
    for service in await api.items(SERVICES.at()):
        spec = service["spec"]
        own = [each for each in spec.get("clusterIPs") or [] if each != "None"]
        members |= set(own)
        serves_dns = any(each["port"] == _DNS_PORT for each in spec.get("ports") or [])
        if serves_dns and service["metadata"]["namespace"] in _DNS_NAMESPACES:
            dns += own
    ranges = await sweep.if_served(api.items(SERVICE_RANGES.at()))
    stated = [cidr for each in ranges for cidr in each["spec"]["cidrs"]]
    servers = [split_url(url)[0] for url in await addresses.advertised(api)]
    return {
        "ranges": guest_ranges.of_provider(nodes, stated, servers, members),
        "dns": sorted({*dns, *(await _nameservers(api, nodes) or earlier.get("dns", ()))}),
        "defaultStorageClasses": [
            each["metadata"]["name"]
            for each in classes
            if "true" in map(annotations_of(each).get, _DEFAULT_CLASS)
        ],
    }


async def _nameservers(api: Api, nodes: list[Json]) -> list[str]:
    """Return the addresses that the kubelets give pods for DNS, or none if they do not say."""

    async def ask(node: Json) -> list[str]:
        try:
            answer = await api.get(NODES.of(node, "proxy/configz"), timeout=KUBELET_TIMEOUT)
            return [str(ipaddress.ip_address(e)) for e in answer["kubeletconfig"]["clusterDNS"]]
        except (KubeError, LookupError, TypeError, ValueError):
            return []

    ready = [node for node in nodes if condition(node, "Ready").get("status") == "True"]
    return [each for found in await parallel.each(ask, ready[:KUBELETS_ASKED]) for each in found]


async def countable(api: Api, quota: Iterable[str]) -> dict[str, Resource]:
    """Return the kinds that a quota can count, by PLURAL[.GROUP].

    Discovery fails while any extension is down, so it is asked only if `quota` needs it.
    """
    known = {_kind_name(each): each for each in (PODS, CLAIMS, *sweep.NAMESPACED)}
    if set(filter(None, map(guest_quota.counted_kind, quota))) <= known.keys():
        return known
    return {_kind_name(each): each for each in await discovery.namespaced_resources(api)}


def _kind_name(resource: Resource) -> str:
    """Return the resource as PLURAL.GROUP, or just PLURAL for the core group."""
    return f"{resource.plural}.{resource.api_version.rpartition('/')[0]}".rstrip(".")


async def contents(
    api: Api, namespace: str, quota: Iterable[str], kinds: Mapping[str, Resource]
) -> Contents:
    """Return what the namespace holds, as far as `quota` and the defaults limit it."""
    keys = (*quota, *guest_quota.defaults())
    counted = sorted(set(filter(None, map(guest_quota.counted_kind, keys))))
    counts = await parallel.each(lambda kind: _count(api, kinds[kind].at(namespace)), counted)
    pods, claims, services = [await api.items(r.at(namespace)) for r in (PODS, CLAIMS, SERVICES)]
    return Contents(pods, claims, services, dict(zip(counted, counts, strict=True)))


async def _count(api: Api, path: str) -> int:
    """Count a collection without reading it, where the server says how many remain."""
    page = await api.get(path, {"limit": "1"})
    marks = page["metadata"]
    if marks.get("continue") and "remainingItemCount" not in marks:
        return sum([len(each["items"] or []) async for each in api.pages(path)])
    return len(page.get("items") or []) + int(marks.get("remainingItemCount", 0))
