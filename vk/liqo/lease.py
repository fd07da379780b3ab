"""Publishes the hook's report on a Lease of its own, since the hook never writes to a Node."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable

import msgspec

from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import LEASES, Json, timestamp
from vk.logs import FaultLog
from vk.node.lease import DURATION, RENEW_INTERVAL, REQUEST_TIMEOUT
from vk.peering.names import HOOK_LABELS, REPORT_ANNOTATION
from vk.peering.report import HookReport

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5  # How often the report is checked for changes, and so at most written.


async def publish(api: Api, name: str, holder: str, report: Callable[[], HookReport]) -> None:
    """Keep the Lease `name` fresh until cancelled, and then remove it. It is not a lock."""
    path = LEASES.at(api.access.namespace, name)
    faults, written, due = FaultLog(log), "", 0.0
    try:
        while True:
            text = json.dumps(msgspec.to_builtins(report()), separators=(",", ":"))
            if text != written or time.monotonic() >= due:
                try:
                    async with asyncio.timeout(REQUEST_TIMEOUT * 2):
                        await api.apply(path, _lease(name, holder, text))
                    written, due = text, time.monotonic() + RENEW_INTERVAL - POLL_INTERVAL
                    faults.clear("the hook's report is up to date again")
                except (KubeError, TimeoutError) as error:
                    cause = str(error) or "no answer in time"
                    faults.report(f"cannot write the report for `vk status`: {cause}")
                    await asyncio.sleep(POLL_INTERVAL * 3)
            await asyncio.sleep(POLL_INTERVAL)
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
    # The chart sets these. The pod owns the Lease, because an uninstall takes away the pod's
    # rights before it can delete the Lease itself.
    pod, uid = os.environ.get("VK_POD_NAME"), os.environ.get("VK_POD_UID")
    if pod and uid:
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "name": pod, "uid": uid}]
    spec = {
        "holderIdentity": holder,
        "leaseDurationSeconds": DURATION,
        "renewTime": timestamp(micro=True),
    }
    return LEASES.new(metadata, spec=spec)
