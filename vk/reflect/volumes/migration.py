"""Keeps writable the shared claims whose volumes were made when `vk/shared=true` allowed writing.

Such a volume lacks the annotation ACCESS_BY_LABEL. It gets that once its claim has been looked at,
so a label that the provider's admin sets afterwards is never changed.
"""

from vk.copies import marks
from vk.copies.creation import is_refusal
from vk.copies.events import Events
from vk.copies.view import View
from vk.kube.errors import ApiError
from vk.kube.resources import CLAIMS, VOLUMES, Json
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.objects import ACCESS_BY_LABEL, READ_WRITE, SHARED, Backing

# On the provider's claim, so that a consumer that is restored from a backup relabels none twice.
RELABELLED = "vk/relabelled"


def is_due(volume: Json) -> bool:
    """Whether the volume has yet to be migrated."""
    return not marks.annotation(volume, ACCESS_BY_LABEL)


def relabels(volume: Json, remote_claim: Json | None) -> bool:
    """Whether migrating the volume changes the label of the provider's claim to `read-write`."""
    is_bound = (volume.get("status") or {}).get("phase") == "Bound"
    if not (remote_claim and is_due(volume) and is_bound and objects.asks_to_write(volume)):
        return False
    done_before = marks.annotation(remote_claim, RELABELLED)
    return objects.is_offered_read_only(remote_claim) and not done_before


async def migrate(view: View, events: Events, volume: Json, backing: Backing) -> None:
    """Relabel the volume's claim in the provider if that is due, and mark the volume as done."""
    if not is_due(volume):
        return
    remote_claim = await view.provider.find(CLAIMS.at(*backing.place))
    if remote_claim and relabels(volume, remote_claim):
        reason, message = await _relabel(view, remote_claim, backing)
        events.warn({"metadata": volume["spec"]["claimRef"]}, reason, message, CLAIMS)
    done = {"uid": volume["metadata"]["uid"], "annotations": {ACCESS_BY_LABEL: "true"}}
    await view.consumer.patch(VOLUMES.of(volume), {"metadata": done})


async def _relabel(view: View, remote_claim: Json, backing: Backing) -> tuple[str, str]:
    """Label the claim `read-write`. Returns the reason and message of an event on the outcome."""
    metadata = {
        "resourceVersion": remote_claim["metadata"]["resourceVersion"],
        "labels": {SHARED: READ_WRITE},
        "annotations": {RELABELLED: "true"},
    }
    try:
        await view.provider.patch(CLAIMS.of(remote_claim), {"metadata": metadata})
    except ApiError as error:
        if not is_refusal(error) or error.status >= 500:  # A webhook that is down will be back.
            raise
        return "ClaimReadOnly", rules.read_only_message(remote_claim)
    return "ClaimRelabelled", (
        f"The provider's claim {backing} now has the label {SHARED}={READ_WRITE}, so that it "
        f"stays writable. With {SHARED}=true it would be read-only."
    )
