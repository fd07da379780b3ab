"""Adds placeholders' requests to the Node's allocatable, as they use nothing in the provider."""

import math
import time
from collections import Counter
from collections.abc import Mapping

from vk.copies.eligibility import controller_of
from vk.copies.placeholders import is_mirror, is_placeholder
from vk.kube.cache import Cache, Key, key_of
from vk.kube.quantity import MILLI, from_milli, to_milli
from vk.kube.resources import Json
from vk.kube.status import finished
from vk.node.usage import pod_requests

# A DaemonSet's requests count this long after its pod has gone, so the next fits on a full node.
REPLACEMENT_WAIT = 300.0


class PlaceholderRequests:
    def __init__(self, pods: Cache) -> None:
        self._unfinished: set[Key] = set()
        self._mirrors: set[Key] = set()
        # By DaemonSet: its latest pod, what that requests, and until when it counts.
        self._held: dict[str, tuple[Key, Counter[str], float]] = {}
        pods.listen(self._pod_changed)

    def allocatable(self, offered: Mapping[str, str]) -> dict[str, str]:
        """Return `offered`, with each resource raised by what the placeholders request."""
        now = time.monotonic()
        self._held = {owner: held for owner, held in self._held.items() if held[2] > now}
        extra = sum((requests for _, requests, _ in self._held.values()), Counter[str]())
        # The mirror pod's slot is added only once it is needed, so that --pods shows as given.
        slots = to_milli(offered.get("pods", "0"))
        if slots and len(self._unfinished) * MILLI >= slots:
            extra["pods"] += len(self._mirrors) * MILLI
        return {
            name: from_milli(to_milli(amount) + extra[name], binary=amount.endswith("i"))
            if extra[name]
            else amount
            for name, amount in offered.items()
        }

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Track placeholders' requests by owner, until REPLACEMENT_WAIT after each has ended."""
        pod = new or old or {}
        key, counts = key_of(pod), bool(new) and not finished(pod)
        (self._unfinished.add if counts else self._unfinished.discard)(key)
        if is_mirror(pod):
            (self._mirrors.add if counts else self._mirrors.discard)(key)
        elif is_placeholder(pod):
            owner = (controller_of(pod) or pod["metadata"])["uid"]
            if counts:
                self._held[owner] = key, pod_requests(pod["spec"]), math.inf
            for each, (latest, requests, _) in list(self._held.items()):
                if latest == key and (not counts or each != owner):
                    self._held[each] = key, requests, time.monotonic() + REPLACEMENT_WAIT
