"""Puts a provider's release back to an earlier revision. Each function raises VkError."""

from vk.diagnose import conditions
from vk.install import helm, waiting
from vk.install.release import SideRelease
from vk.kube.resources import CONFIG_MAPS
from vk.peering import layout


async def revision(provider: SideRelease) -> int:
    """Return the number of the release's newest revision, or 0 if there is no release."""
    found = await helm.revisions(provider.api, provider.release_namespace, provider.name)
    return max((int(layout.labels_of(each)["version"]) for each in found), default=0)


async def to_revision(provider: SideRelease, number: int) -> None:
    """Roll the release back, and wait until its agent has applied those terms."""
    api, name, home = provider.api, provider.name, provider.release_namespace
    await provider.helm.run(
        *("rollback", name, str(number), f"--namespace={home}", f"--history-max={helm.HISTORY}"),
        access=api.access,
    )
    if await api.metadata(CONFIG_MAPS.at(home, layout.options_name(name))):  # Or it has no agent.
        await waiting.for_conditions(lambda: conditions.of_provider(api, name, home))
