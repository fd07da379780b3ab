"""Puts a provider's release back as it was. Each function raises VkError."""

from dataclasses import dataclass

from vk.agent import rules
from vk.diagnose import conditions
from vk.install import sweep, waiting
from vk.install.release import SideRelease
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, Json
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.conditions import Type
from vk.peering.layout import annotations_of, labels_of


@dataclass(frozen=True)
class Checkpoint:
    revision: int  # The release's newest, or 0 if there is no release.
    namespaces: list[Json]  # Those that vk has made.


async def checkpoint(provider: SideRelease) -> Checkpoint:
    """Return the release's current revision and the peering's namespaces, to restore later."""
    made = await sweep.find(provider, NAMESPACES)
    return Checkpoint(await provider.release.revision(), [e for e in made if not deleting(e)])


async def restore(provider: SideRelease, earlier: Checkpoint) -> None:
    """Roll the release back, wait until its agent has applied that, and restore the levels."""
    api, name, home = provider.api, provider.name, provider.release_namespace
    if earlier.revision != await provider.release.revision():
        await provider.release.roll_back(earlier.revision)
        if await api.metadata(CONFIG_MAPS.at(home, layout.options_name(name))):  # It has an agent.
            await waiting.for_conditions(
                lambda: conditions.of_provider(api, name, home),
                lambda each: each.type == Type.API_LINK,
            )
    # The agent never lowers a Pod Security level by itself.
    for each in earlier.namespaces:
        labels = {rules.ENFORCE: labels_of(each).get(rules.ENFORCE)}
        annotations = {key: annotations_of(each).get(key) for key in rules.ANNOTATIONS}
        patch = {"metadata": {"labels": labels, "annotations": annotations}}
        try:
            await api.patch(NAMESPACES.of(each), patch)
        except ApiError as error:
            if error.status != 404:  # A counterpart can go at any time.
                raise
