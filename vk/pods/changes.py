"""What to send to a copy when its running pod has changed. Nothing here touches a cluster."""

import contextlib
import json

from vk.copies import marks
from vk.copies.references import CONTAINER_LISTS
from vk.kube.resources import Json
from vk.pods import translate

_LISTS = ("initContainers", "containers")


def last_applied(copy: Json) -> Json:
    """Return the `translate.applied` summary that is stored on the copy, or {} if unreadable."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(applied := json.loads(marks.annotation(copy, marks.APPLIED)), dict):
            return applied
    return {}


def outdated(pod: Json, copy: Json) -> bool:
    """Whether the pod has changes that have not been sent to its copy."""
    lacking = translate.lacking_ephemeral(pod, copy)
    return bool(lacking) or translate.applied(pod) != last_applied(copy)


def resize_patch(pod: Json, copy: Json) -> Json | None:
    """Return a strategic merge patch that resizes the copy, or None if no resize is due."""
    if translate.applied(pod)["resources"] == last_applied(copy).get("resources"):
        return None
    spec = {
        kind: [{"name": c["name"], "resources": c.get("resources", {})} for c in pod["spec"][kind]]
        for kind in _LISTS
        if pod["spec"].get(kind)
    }
    whole = {"resources": pod["spec"]["resources"]} if "resources" in pod["spec"] else {}
    return spec_patch(copy, spec | whole)


def update_patch(pod: Json, copy: Json, *, resized: bool) -> Json | None:
    """Return a patch of the copy's labels, annotations, images and deadline, or None.

    It is a strategic merge patch, so what the provider added or rewrote is left alone. Unless
    `resized`, the old resources stay on record, so that the resize is tried again.
    """
    before, after = last_applied(copy), translate.applied(pod)
    if not resized:
        after["resources"] = before.get("resources")
    if after == before:
        return None
    meta: Json = {"uid": copy["metadata"]["uid"]}
    for kind, pairs in (("labels", translate.labels), ("annotations", translate.annotations)):
        removed = (key for key in before.get(kind, []) if not key.startswith(marks.PREFIX))
        meta[kind] = dict.fromkeys(removed) | pairs(pod)
    meta["annotations"][marks.APPLIED] = json.dumps(after)
    spec: Json = {}
    for kind in _LISTS:
        for container in pod["spec"].get(kind) or []:
            name, image = container["name"], container.get("image")
            if before.get("images", {}).get(name, image) != image:
                spec.setdefault(kind, []).append({"name": name, "image": image})
    if after["deadline"] != before.get("deadline"):
        spec["activeDeadlineSeconds"] = after["deadline"]
    return spec_patch(copy, spec) | {"metadata": meta}


def spec_patch(copy: Json, spec: Json) -> Json:
    """Wrap `spec` in a strategic merge patch with the copy's UID and its order of containers."""
    order = {
        f"$setElementOrder/{kind}": [{"name": c["name"]} for c in copy["spec"][kind]]
        for kind in CONTAINER_LISTS
        if kind in spec
    }
    return {"metadata": {"uid": copy["metadata"]["uid"]}, "spec": spec | order}
