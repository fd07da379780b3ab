"""Chooses the addresses at which a peering's pods reach the two clusters' API servers."""

from vk.errors import VkError
from vk.install import addresses, enrol, join
from vk.install.addresses import ApiEndpoint
from vk.install.changes import Flags
from vk.install.guest import GuestSide
from vk.install.release import SideRelease
from vk.install.waiting import Say
from vk.kube.api import Api
from vk.kube.resources import Json


async def to_consumer(flags: Flags, consumer: SideRelease, chosen: Json, old: Json) -> ApiEndpoint:
    """Return how vk's pods reach the consumer. If the provider dials, record how in `chosen`."""
    admin, server = consumer.api, chosen.get("server")
    record = await enrol.check_store(enrol.key_store(consumer), consumer.name, consumer.consumer_id)
    if chosen.get("dialFrom") == "provider":
        if not server or server != old.get("server"):
            chosen["server"] = (await addresses.for_other_cluster(admin, server, "--server")).server
        return await addresses.for_own_pods(admin)
    if flags.reuse and record and record.server == server:
        # This admin's kubeconfig may lack the proxy or the TLS name that vk's pods need.
        return ApiEndpoint(record.server, None, record.tls_name, record.proxy_url)
    if server:
        return await addresses.for_other_cluster(admin, server, "--server")
    return await addresses.for_own_pods(admin)


async def to_provider(
    flags: Flags, consumer: SideRelease, provider: SideRelease | GuestSide | None, chosen: Json
) -> ApiEndpoint | None:
    """Return how vk's pods reach the provider, and record that in `chosen`."""
    if provider is None or chosen.get("dialFrom") == "provider":
        return None
    if isinstance(provider, GuestSide):
        return provider.endpoint
    given = chosen.get("remoteServer")
    endpoint = await join.stored_endpoint(consumer) if flags.reuse else None
    if not endpoint or "remote_server" in flags.given or given not in (None, endpoint.server):
        endpoint = await addresses.for_other_cluster(provider.api, given, "--remote-server")
    chosen["remoteServer"] = endpoint.server
    return endpoint


def needs_pod_api_server(flags: Flags, chosen: Json, old: Json) -> bool:
    """Whether this run must find the address at which offloaded pods reach the consumer's API."""
    has_looked = flags.reuse and old and not (old.get("server") or old.get("network"))
    return not has_looked and not any(map(chosen.get, ("podApiServer", "server", "network")))


async def pod_api_server(admin: Api, say: Say) -> Json:
    """Return podApiServer if the kubeconfig has a DNS name or a balancer, which vk cannot find.

    One server's own address is left out, since vk can then choose a live server by itself.
    """
    try:
        server = (await addresses.for_other_cluster(admin, None, "--pod-api-server")).server
    except VkError as error:
        say(f"warning: offloaded pods cannot use the consumer's API: {error}")
        return {}
    is_one_server = addresses.is_among(server, await addresses.advertised(admin))
    return {} if is_one_server else {"podApiServer": server}
