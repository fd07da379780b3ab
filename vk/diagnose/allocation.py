"""How much of a virtual node is in use, as the consumer's scheduler counts it."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from vk.copies.placeholders import is_mirror, is_placeholder
from vk.kube.quantity import to_milli
from vk.kube.resources import Json
from vk.kube.status import finished
from vk.node.capacity import ESSENTIAL, quantities
from vk.node.usage import pod_requests


class Allocation(msgspec.Struct, frozen=True):
    """One resource of a node. Scripts read these fields in `vk status`, so none may change."""

    offered: str
    used: str
    free: str


def by_resource(node: Json | None, pods: Sequence[Json]) -> dict[str, Allocation]:
    """Return how much of each resource the node offers, and how much is used and free.

    Placeholders count as neither offered nor used, as the Node's allocatable is raised for them.
    """
    allocatable = ((node or {}).get("status") or {}).get("allocatable") or {}
    used, raised = Counter[str](), Counter[str]()
    for pod in pods:
        if not finished(pod) and not is_mirror(pod):
            (raised if is_placeholder(pod) else used).update(pod_requests(pod["spec"]))
    offered = {name: max(0, to_milli(text) - raised[name]) for name, text in allocatable.items()}
    return {
        name: Allocation(
            *(
                quantities({name: n})[name]
                for n in (amount, used[name], max(0, amount - used[name]))
            )
        )
        for name, amount in offered.items()
        if (amount or used[name] or name in ESSENTIAL) and quantities({name: amount})
    }
