"""Gives offloaded pods their IPs under --pod-ips, in the blocks that the gateway has chosen."""

from vk.copies import marks
from vk.kube.resources import Json
from vk.peering import ranges
from vk.peering.ranges import Block


def with_pod_ip(wanted: Json, pod: Json, copy: Json, blocks: list[Block]) -> Json:
    """Return the status `wanted`, with the address at which the consumer sees the pod's copy.

    Without a block for it, the pod keeps the IP that it has, unless the copy has moved since.
    """
    listed = (each["ip"] for each in (copy.get("status") or {}).get("podIPs") or [])
    real = next(filter(ranges.block_of, listed), None)
    if not real or copy["spec"].get("hostNetwork"):
        return wanted
    unmoved = real in marks.annotation(pod, marks.POD_IP).split(",")
    address = ranges.seen_address(blocks, real) or (unmoved and pod["status"].get("podIP"))
    return wanted | {"podIP": address, "podIPs": [{"ip": address}]} if address else wanted
