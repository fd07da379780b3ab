"""A kubelet's check of host ports, for pods that name their node and so pass no scheduler."""

from typing import NamedTuple

from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.resources import Json
from vk.kube.status import condition, finished

EVERY_ADDRESS = "0.0.0.0"


class HostPort(NamedTuple):
    number: int
    protocol: str
    address: str

    def __str__(self) -> str:
        return f"{self.number}/{self.protocol}"


def host_ports(pod: Json) -> set[HostPort]:
    """Return the host ports of the pod's containers and sidecars, which it holds while it runs."""
    spec = pod["spec"]
    sidecars = [c for c in spec.get("initContainers") or [] if c.get("restartPolicy") == "Always"]
    return {
        HostPort(port["hostPort"], port.get("protocol", "TCP"), port.get("hostIP") or EVERY_ADDRESS)
        for container in (*sidecars, *spec["containers"])
        for port in container.get("ports") or []
        if port.get("hostPort")
    }


def conflict(wanted: set[HostPort], held: set[HostPort]) -> HostPort | None:
    """Return the lowest of the `wanted` ports that clashes with a `held` one, or None."""
    on_any = {port._replace(address=EVERY_ADDRESS) for port in held}
    taken = (p for p in wanted if p in on_any or {p, p._replace(address=EVERY_ADDRESS)} & held)
    return min(taken, default=None)


class HostPorts:
    def __init__(self, view: View) -> None:
        self._view = view
        self._wanted: dict[Key, set[HostPort]] = {}  # Of unfinished pods that have any.
        view.pods.listen(self._pod_changed)

    async def taken(self, pod: Json) -> HostPort | None:
        """Return a host port of the pod that another pod holds, or None.

        A port is returned only once the provider has confirmed that the pod has no copy.
        """
        view, wanted = self._view, self._wanted.get(key_of(pod))
        if not wanted or condition(pod, "PodScheduled"):
            return None
        for key, held in list(self._wanted.items()):
            other = view.pods.get(key) if conflict(wanted, held) else None
            if not other or not view.cached_copy(other):
                continue
            # A rejection cannot be undone, so both clusters are asked.
            live = await view.live_pod(key)
            if live and not finished(live) and not await view.live_copy(pod):
                return conflict(wanted, host_ports(live))
        return None

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Record the host ports of an unfinished pod, and forget those of any other."""
        if new and not finished(new) and (ports := host_ports(new)):
            self._wanted[key_of(new)] = ports
        else:
            self._wanted.pop(key_of(new or old or {}), None)
