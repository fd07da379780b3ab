"""The provider's half of an install. It needs the consumer's id, but never the consumer.

The steps are `connect`, `check`, `create_namespaces` and then the release's `install`. They are
separate so that `vk peer` can check both clusters before it changes either. Each raises VkError.
"""

from vk.daemon import grants
from vk.install import namespaces, preflight, volume_setup
from vk.install.helm import Helm
from vk.install.pod_security import CHOSEN
from vk.install.release import INSTALL_RULES, SideRelease
from vk.kube.api import Api
from vk.kube.resources import NAMESPACES
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import Peering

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


async def chosen_level(provider: PeeringSide) -> str | None:
    """The --pod-security that the peering was last given."""
    found = await provider.items(NAMESPACES, provider.selector)
    return next(filter(None, (annotations_of(each).get(CHOSEN) for each in found)), None)


async def create_namespaces(
    provider: SideRelease, level: str | None, *, only_new: bool = False
) -> None:
    """Create the release's namespace and the offloaded ones, as `namespaces.ensure` does."""
    names = [provider.release_namespace, *provider.namespaces.values()]
    await namespaces.wait_for_deletions(provider, names)
    await namespaces.ensure(provider.api, provider.peering, level, only_new=only_new)
    await provider.create_namespace()
