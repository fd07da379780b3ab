"""The provider's half of an install. It needs the consumer's id, but never the consumer.

The steps are `connect`, `check`, `create_namespaces` and then the release's `install`. They are
separate so that `vk peer` can check both clusters before it changes either. Each raises VkError.
"""

from vk import grants
from vk.config import Options
from vk.install import namespaces, preflight, volume_setup
from vk.install.helm import Helm
from vk.install.release import INSTALL_RULES, SideRelease
from vk.kube.api import Api
from vk.names import Peering

_RULES = [*INSTALL_RULES, *grants.PROVIDER_CLUSTER_RULES]


async def connect(helm: Helm, api: Api, peering: Peering) -> SideRelease:
    """Check that these credentials can install a peering in the cluster behind `api`."""
    cluster = await preflight.check_cluster(api, _RULES, consumer_id=peering.consumer_id)
    return SideRelease(api, peering.name, peering.consumer_id, peering.namespaces, cluster, helm)


async def check(provider: SideRelease, options: Options) -> list[str]:
    """Check that the names are free and that pods could run here. Returns warnings."""
    await provider.installed_values()
    await preflight.check_provider(provider, provider.namespaces)
    await provider.check_namespace()
    warnings = await volume_setup.check_provider(provider.api, options)
    return warnings + await preflight.check_placement(provider.api, options)


async def create_namespaces(provider: SideRelease, options: Options) -> None:
    """Create the release's namespace and the offloaded ones, where they are missing."""
    names = [provider.release_namespace, *provider.namespaces.values()]
    await namespaces.wait_for_deletions(provider, names)
    await namespaces.ensure(provider.api, provider.peering, options.pod_security)
    await provider.create_namespace()
