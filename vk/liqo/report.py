"""The hook's Lease, which carries its report: the Nodes are Liqo's, and stay untouched."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable

from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import LEASES, Json, timestamp
from vk.logs import FaultLog
from vk.names import HOOK_LABELS, REPORT_ANNOTATION
from vk.node.lease import DURATION, RENEW_INTERVAL, REQUEST_TIMEOUT

log = logging.getLogger(__name__)

LOOK_INTERVAL = 0.5  # Looking costs no request, and this bounds the rate of writes.


async def publish(api: Api, name: str, holder: str, report: Callable[[], Json]) -> None:
    """Keep the Lease `name` fresh until cancelled, and then remove it. It is no lock."""
    path = LEASES.at(api.access.namespace, name)
    faults, written, due = FaultLog(log), "", 0.0
    try:
        while True:
            text = json.dumps(report(), separators=(",", ":"))
            if text != written or time.monotonic() >= due:
                try:
                    async with asyncio.timeout(REQUEST_TIMEOUT * 2):
                        await api.apply(path, _lease(name, holder, text))
                    written, due = text, time.monotonic() + RENEW_INTERVAL - LOOK_INTERVAL
                    faults.clear("the hook's report is up to date again")
                except (KubeError, TimeoutError) as error:
                    cause = str(error) or "no answer in time"
                    faults.report(f"cannot write the report for `vk status`: {cause}")
                    await asyncio.sleep(LOOK_INTERVAL * 3)
            await asyncio.sleep(LOOK_INTERVAL)
    finally:
        with contextlib.suppress(KubeError, TimeoutError):
            async with asyncio.timeout(REQUEST_TIMEOUT):
                await api.delete(path)


def _lease(name: str, holder: str, report: str) -> Json:
    metadata: Json = {
        "name": name,
        "labels": HOOK_LABELS,
        "annotations": {REPORT_ANNOTATION: report},
    }
    # Set by the chart. An uninstalled pod loses its rights before it can tidy up.
    pod, uid = os.environ.get("VK_POD_NAME"), os.environ.get("VK_POD_UID")
    if pod and uid:
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": uid}]
    spec = {
        "holderIdentity": holder,
        "leaseDurationSeconds": DURATION,
        "renewTime": timestamp(micro=True),
    }
    return LEASES.new(metadata, spec=spec)
