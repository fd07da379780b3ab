"""`vk node`: the virtual node as the chart's pods run it."""

from vk.daemon import node
from vk.identity import crypto_process, state
from vk.identity.provider_credential import ProviderCredential
from vk.identity.store import SecretStore
from vk.peering import layout
from vk.peering.names import KUBELET_PORT
from vk.peering.release import own_release
from vk.peering.remote import RemoteSource
from vk.runtime import process, serving

METRICS_PORT = 9090


async def run(name: str) -> None:
    """Serve until SIGTERM. Raises VkError, perhaps inside an ExceptionGroup, on a fatal error."""
    process.tune_allocator()
    with crypto_process.in_a_child():
        await _run(name)


async def _run(name: str) -> None:
    async with own_release("consumer", name) as release:
        store = SecretStore(release.api, release.namespace, layout.keys_name(name))
        consumer_id = (await state.wait_for(store, name)).record.consumer_id
        link = None
        if release.live.options.dial_from == "provider":
            from vk.daemon.api_link import ApiLink  # Only here, to save memory.

            link = ApiLink(release, consumer_id, METRICS_PORT)
        source: RemoteSource = link or ProviderCredential(release, consumer_id)
        siblings = link.siblings if link else None
        listener = serving.listen(None, KUBELET_PORT, "pod")
        monitor = serving.listen(None, METRICS_PORT, "pod")
        await node.run(
            name, release.live, store, source, listener, monitor, release=release, siblings=siblings
        )
