"""Reading an object's conditions, and whether it has finished or is being deleted."""

from vk.kube.resources import Json


def deleting(obj: Json) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def finished(pod: Json) -> bool:
    return (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed")


def condition(obj: Json | None, kind: str) -> Json:
    """Return the object's condition of that type, or {} if it has none."""
    conditions: list[Json] = ((obj or {}).get("status") or {}).get("conditions") or []
    for each in conditions:
        if each["type"] == kind:
            return each
    return {}
