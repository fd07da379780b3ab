"""Finds an address of a cluster's API that vk's pods can use."""

import contextlib
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from vk.errors import VkError, listed
from vk.identity import authorities
from vk.kube import dial
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import ENDPOINT_SLICES, SERVICES
from vk.supervisors import discovery

TRY_TIMEOUT = 3.0
MAX_TRIED = 5  # How many of the cluster's servers are tried.


@dataclass(frozen=True)
class ApiEndpoint:
    """An API server's address, and what is needed to connect to it."""

    server: str
    ca: bytes | None = field(default=None, repr=False)
    tls_name: str | None = None
    proxy_url: str | None = field(default=None, repr=False)


async def for_own_pods(api: Api) -> ApiEndpoint:
    """Return the address at which the cluster's own pods reach it."""
    spec = (await api.get(SERVICES.at(discovery.NAMESPACE, discovery.NAME)))["spec"]
    return ApiEndpoint(f"https://{dial.join_host(spec['clusterIP'], spec['ports'][0]['port'])}")


async def for_other_cluster(api: Api, given: str | None, flag: str) -> ApiEndpoint:
    """Return the address at which another cluster's pods reach this one. Raises VkError.

    That is `given`, or else the kubeconfig's address, or else a server's own.
    """
    access, ca = api.access, await authorities.server_ca(api)
    if given and is_local(given):
        raise VkError(
            f"{flag} {given} is loopback, which in a pod is the pod itself. "
            f"Give an address of the {api.role} that other machines can reach."
        )
    proxy = None if access.proxy_url and is_local(access.proxy_url) else access.proxy_url
    # A path means a proxy such as Rancher's, which takes only credentials of its own.
    usable = not is_local(access.server) and not urlsplit(access.server).path
    first = given or (access.server if usable else None)
    tried = []
    if first:
        tried += [
            ApiEndpoint(first, ca, name, proxy) for name in dict.fromkeys([access.tls_name, None])
        ]
        if api.role == "provider" and access.ca != ca:
            # A token passes a balancer that ends TLS, where a node's certificate would not.
            tried.append(ApiEndpoint(first, access.ca, access.tls_name, proxy))
    servers = [url for url in await advertised(api) if not is_local(url)]
    if not given:
        tried += [ApiEndpoint(url, ca, None, proxy) for url in servers[:MAX_TRIED]]
    for endpoint in tried:
        if await _answers(access, endpoint):
            return endpoint
    if given:
        return tried[0]  # It does not answer from here, but it may from the pod.
    problem = "is loopback" if is_local(access.server) else "is a proxy, and no API server itself"
    others = f", and its servers at {listed(servers)} do not answer from here" if servers else ""
    raise VkError(
        f"the {api.role}'s address {access.server} {problem}{others}. "
        f"Give {flag} with an address that a pod in the other cluster can reach."
    )


async def advertised(api: Api) -> list[str]:
    """Return the URL of each of the cluster's API servers."""
    found = await api.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
    return discovery.servers_in(found or {})


def is_among(url: str, servers: list[str]) -> bool:
    """Whether `url` has the host and port of one of `servers`."""
    return dial.split_url(url) in map(dial.split_url, servers)


def is_local(url: str) -> bool:
    """Whether the URL means this machine, which in a pod would be the pod itself."""
    host = dial.split_url(url)[0]
    return dial.is_loopback(host) or host in ("0.0.0.0", "::") or host.endswith(".localhost")


async def _answers(access: ClusterAccess, endpoint: ApiEndpoint) -> bool:
    """Whether the cluster answers there. Its certificate proves that, so send no credentials."""
    anonymous = ClusterAccess(
        access.role,
        endpoint.server,
        Credential(),
        endpoint.ca,
        endpoint.tls_name,
        proxy_url=access.proxy_url,
    )
    try:
        async with Api(anonymous) as api:
            with contextlib.suppress(ApiError):
                await api.read("GET", "/version", timeout=TRY_TIMEOUT)
    except KubeError:
        return False
    return True
