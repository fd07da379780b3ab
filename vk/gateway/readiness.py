"""Takes a replica whose node has died out of the gateway's Service, which is pods' nameserver.

Kubernetes does that after most of a minute, and until then a share of all DNS queries is lost. So
the replica that sees a sibling fall silent sets that pod's Ready condition to False, as the node
controller will. A replica that finds itself marked so is alive after all, and undoes the mark.
"""

import asyncio
import logging
import time

from vk.gateway.replicas import SILENT_REASON, Replicas
from vk.kube.api import STRATEGIC, Api
from vk.kube.errors import KubeError
from vk.kube.resources import PODS, Json, timestamp
from vk.logs import FaultLog

log = logging.getLogger(__name__)

POLL = 0.2
TIMEOUT = 2.0  # The dead node may have had an API server too, so try again soon.
PATIENCE = 30.0  # After this, the node controller is about to do the same.


def change(pod: Json, own: str, lost: set[str]) -> Json | None:
    """Return the Ready condition that the replica `own` should write to `pod`, or None.

    `lost` names the siblings that have fallen silent, and have yet to be marked.
    """
    name = pod["metadata"]["name"]
    if name == own and pod["markedSilent"]:
        return {"status": "True", "reason": None, "message": None}
    if name in lost and pod["ready"]:
        message = f"The replica {own} no longer hears from this one."
        return {"status": "False", "reason": SILENT_REASON, "message": message}
    return None


async def run(api: Api, replicas: Replicas, own: str) -> None:
    """Mark each sibling once as it falls silent, and unmark this replica, until cancelled."""
    faults = FaultLog(log)
    last_heard: dict[str, float] = {}  # Of the replicas that have not been marked since.
    while True:
        await asyncio.sleep(POLL)
        now, alive = time.monotonic(), replicas.alive()
        silent = last_heard.keys() - {each.name for each in alive}
        lost = {name for name in silent if now - last_heard[name] < PATIENCE}
        last_heard = {name: last_heard[name] for name in lost}
        last_heard |= {each.name: now for each in alive if not each.draining}
        for pod in list(replicas.pods.everything()):
            if ready := change(pod, own, lost):
                try:
                    await _write(api, pod, ready)
                    last_heard.pop(pod["metadata"]["name"], None)
                except KubeError as error:
                    faults.report(f"cannot change the readiness of a replica: {error}")


async def _write(api: Api, pod: Json, ready: Json) -> None:
    """Patch the pod's Ready condition, unless its kubelet has reported since the cache saw it."""
    meta = pod["metadata"]
    conditions = [{"type": "Ready", "lastTransitionTime": timestamp(), **ready}]
    patch = {
        "metadata": {"resourceVersion": meta["resourceVersion"]},
        "status": {"conditions": conditions},
    }
    await api.patch(PODS.of(pod, "status"), patch, STRATEGIC, timeout=TIMEOUT)
    log.warning("the replica %s is marked Ready=%s", meta["name"], ready["status"])
