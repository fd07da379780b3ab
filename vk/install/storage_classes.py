"""The checks of StorageClasses that come before --volumes is turned on. None changes anything."""

from vk.errors import VkError, listed
from vk.kube import permissions
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import STORAGE_CLASSES, VOLUMES
from vk.peering.config import Options
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import PEERING_LABEL
from vk.reflect.volumes.rules import is_own_class

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_RULES = [permissions.rule("get create patch delete", STORAGE_CLASSES.plural, "storage.k8s.io")]


async def check_consumer(admin: Api, name: str) -> None:
    """Raise VkError unless the admin can make the peering's StorageClass, or it is there."""
    await permissions.require(admin, _RULES)
    found = await admin.find(STORAGE_CLASSES.named(name))
    if found and not (labels_of(found).get(PEERING_LABEL) == name and is_own_class(found, name)):
        raise VkError(
            f"the consumer has a StorageClass {name} that vk did not make, and --volumes needs "
            "that name. Choose another name for the peering."
        )


async def check_provider(provider: Api, options: Options) -> list[str]:
    """Check that the provider has the class to use. Returns warnings, or raises VkError."""
    if not options.volumes:
        return []
    wanted = options.remote_storage_class
    try:
        found = {c["metadata"]["name"]: c for c in await provider.items(STORAGE_CLASSES.at())}
        if wanted and wanted not in found:
            # Volumes that an admin made by hand may have a class that is only a name.
            volumes = await provider.items(VOLUMES.at())
            if any(each["spec"].get("storageClassName") == wanted for each in volumes):
                return []
    except ApiError as error:
        if error.status != 403:
            raise
        return []  # Using a class takes no right to read it.
    choice = f"Choose one of {listed(sorted(found))} with" if found else "Make one, and give"
    remedy = f"{choice} --remote-storage-class (remote.storageClass in --values)"
    if wanted and wanted not in found:
        raise VkError(f"the provider has no StorageClass {wanted}. {remedy}.")
    if wanted or any(annotations_of(each).get(_DEFAULT_CLASS) == "true" for each in found.values()):
        return []
    return [f"the provider has no default StorageClass, so new claims may never bind. {remedy}"]
