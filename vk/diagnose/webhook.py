"""Checks that the admission webhook of --place is working."""

import contextlib

from vk.diagnose.findings import Finding
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, WEBHOOKS
from vk.kube.status import condition, deleting
from vk.peering import remedies
from vk.peering.layout import webhook_name
from vk.peering.names import PEERING_LABEL


async def problems(api: Api, name: str, namespace: str) -> list[Finding]:
    """Return a finding if the peering's webhook is not registered, or has no ready pod.

    Call this only for a peering with --place. It returns nothing if these credentials cannot tell.
    """
    with contextlib.suppress(ApiError):
        if not await api.find(WEBHOOKS.named(f"vk-{name}")):
            detail = "--place is not in force, as its webhook is not registered"
            return [Finding("webhook", detail, f"{remedies.repair(name, installed=True)}.")]
        selector = f"{PEERING_LABEL}={name},app.kubernetes.io/component=webhook"
        pods = await api.items(PODS.at(namespace), {"labelSelector": selector})
        if not any(condition(p, "Ready").get("status") == "True" and not deleting(p) for p in pods):
            detail = (
                "the webhook of --place has no ready pod, so new pods are refused under `always`, "
                "and keep to real nodes under `overflow`"
            )
            described = f"kubectl --namespace {namespace} describe deployment {webhook_name(name)}"
            return [Finding("webhook", detail, f"See `{described}`, and its pods.")]
    return []
