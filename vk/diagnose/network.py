"""The state of --network, as the consumer's gateways tell it, and the hops of a connection."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import msgspec

from vk.diagnose.findings import Hop, Result
from vk.kube.api import Api
from vk.kube.errors import ApiError, KubeError, Unreadable
from vk.kube.resources import PODS
from vk.kube.status import condition, deleting
from vk.link import Failure
from vk.peering import remedies
from vk.peering.network import (
    GATEWAY_LABEL,
    LINK_PORT,
    ROUTER_CONTROL_PORT,
    ROUTER_DATA_PORTS,
    ROUTER_LABEL,
    STATUS_PORT,
    gateway_name,
)
from vk.peering.report import GatewayStatus, ProbeStep

STATUS_TIMEOUT = 5.0
PROBE_TIMEOUT = 15.0

_PROVIDER_PODS = "`kubectl get pods --all-namespaces --selector {label}={name}` in the provider"
_LINK_REMEDIES: dict[str | None, str] = {
    Failure.UNREACHABLE: "Let the gateway's pods through to that address, or give another with "
    "--remote-server or --link-address.",
    Failure.FORBIDDEN: "The link's token or its grant is gone. vk replaces the token by itself. "
    "If this lasts, run {again}.",
    Failure.NO_GATEWAY: f"See {_PROVIDER_PODS}. If they are ready, let its API server reach their "
    f"TCP port {LINK_PORT} in every firewall between.",
    Failure.WRONG_KEYS: "vk replaces keys that do not match. If this lasts, its log says why.",
    None: f"See {_PROVIDER_PODS}, and their logs. Check the network between the clusters, and "
    f"that the API server which is dialled may reach TCP port {LINK_PORT} of its own gateways.",
}
_ROUTERS = (
    f"Read the logs of that cluster's pods with the label {ROUTER_LABEL}. Let its nodes reach the "
    f"TCP ports {ROUTER_CONTROL_PORT} to {ROUTER_DATA_PORTS[-1]} of the gateway's pods."
)
_BETWEEN_NODES = (
    "Open that between that cluster's nodes, and in any NetworkPolicy of the gateway's namespace."
)
_HOP_REMEDIES = {
    "link": _LINK_REMEDIES[None],
    "to-pod": "Check that no NetworkPolicy of the provider, and no firewall between its nodes, "
    "keeps its gateway from that port of offloaded pods.",
    **dict.fromkeys(("routers", "to-pod-ip", "from-pod-ip"), _ROUTERS),
    **dict.fromkeys(("replicas", "ports"), _BETWEEN_NODES),
    "nameserver": "The gateway restores its Service by itself. If this lasts, run {again}. "
    "If another Service has taken the address, delete that one, or the pods that ask it.",
    "dns": f"Read the logs of {_PROVIDER_PODS}. If no answer comes, open that port between the "
    "provider's nodes.",
    "to-consumer": f"Read the logs of {_PROVIDER_PODS}, and check that the consumer's gateway "
    "may reach the consumer's API servers, and that TCP ports 20000 to 32767 are open between "
    "the provider's nodes.",
}


@dataclass(frozen=True)
class Gateways:
    """The gateway's replicas in the consumer, and the status that each reported."""

    namespace: str
    ready: list[str]
    statuses: list[GatewayStatus]
    errors: list[KubeError]  # Of the ready replicas that did not answer.

    @property
    def forbidden(self) -> bool:
        """True if these credentials may not ask the replicas for their status."""
        return any(isinstance(each, ApiError) and each.status == 403 for each in self.errors)


class NetworkStatus(msgspec.Struct, frozen=True):
    """The network in `vk status`. Scripts read these fields, so none may change."""

    link: Literal["up", "down", "unknown"]
    gateways: int  # Ready replicas in the consumer.
    links: int
    connections: int


async def ask_gateways(api: Api, name: str, namespace: str) -> Gateways:
    pods = await api.items(PODS.at(namespace), {"labelSelector": f"{GATEWAY_LABEL}={name}"})
    ready = [
        pod["metadata"]["name"]
        for pod in pods
        if condition(pod, "Ready").get("status") == "True" and not deleting(pod)
    ]

    async def ask(pod: str) -> GatewayStatus | KubeError:
        try:
            answer = await api.get(_path(namespace, pod, "status"), timeout=STATUS_TIMEOUT)
            return msgspec.convert(answer, GatewayStatus)
        except KubeError as error:
            return error
        except msgspec.ValidationError as error:
            return Unreadable(f"the status of the gateway {pod} cannot be read: {error}")

    answers = await asyncio.gather(*map(ask, ready))
    statuses = [each for each in answers if isinstance(each, GatewayStatus)]
    return Gateways(namespace, ready, statuses, [e for e in answers if isinstance(e, KubeError)])


def _path(namespace: str, pod: str, route: str) -> str:
    """Return the API path that proxies to a route on a gateway pod's status port."""
    return PODS.at(namespace, f"{pod}:{STATUS_PORT}", f"proxy/{route}")


def summarize(gateways: Gateways) -> NetworkStatus:
    statuses = gateways.statuses
    unknown = gateways.ready and not statuses
    return NetworkStatus(
        link="unknown" if unknown else "up" if any(each.linked for each in statuses) else "down",
        gateways=len(gateways.ready),
        links=sum(len(each.peers) for each in statuses),
        connections=sum(each.connections for each in statuses),
    )


def check(name: str, gateways: Gateways) -> list[Hop]:
    """Judge the hops that the gateways' status shows, up to the first that is not ok."""
    place = f"--namespace {gateways.namespace}"
    if not gateways.ready:
        remedy = f"See `kubectl {place} describe deployment {gateway_name(name)}`, and its pods."
        return [Hop("gateway", Result.BROKEN, "no gateway is ready in the consumer", remedy)]
    if gateways.forbidden:
        return [Hop("gateway", Result.UNTRIED, "you may not get pods/proxy of the gateways", None)]
    if not gateways.statuses:
        detail = f"the API server gets no answer from the gateways: {gateways.errors[0]}"
        remedy = f"Let it reach TCP port {STATUS_PORT} of the pods in {gateways.namespace}."
        return [Hop("gateway", Result.BROKEN, detail, remedy)]
    hops = [Hop("gateway", Result.OK, f"{len(gateways.statuses)} answer in the consumer", None)]
    if not (links := summarize(gateways).links):
        status = max(gateways.statuses, key=lambda each: bool(each.link_error))
        detail = (
            f"the link is down: {status.link_error or 'no gateway of the provider has dialled'}"
        )
        remedy = _LINK_REMEDIES.get(status.link_failure, _LINK_REMEDIES[None])
        return [*hops, Hop("link", Result.BROKEN, detail.rstrip("."), _filled(remedy, name))]
    hops.append(Hop("link", Result.OK, f"{links} to the provider's gateways", None))
    error = next(filter(None, (each.write_error for each in gateways.statuses)), None)
    if not error and all(each.stale for each in gateways.statuses):
        error = "the gateways are not following the consumer's Services"
    if error:
        remedy = f"If the gateways have lost their rights, run {remedies.peer_again(name)}."
        return [*hops, Hop("endpoints", Result.BROKEN, error.rstrip("."), remedy)]
    return [*hops, Hop("endpoints", Result.OK, "the gateways keep their slices current", None)]


async def follow(api: Api, name: str, gateways: Gateways, skip: Collection[str] = ()) -> list[Hop]:
    """Run `check`, then probe a connection to an offloaded pod and one to the consumer's API.

    The hops stop at the first that is broken. Those named in `skip` are left out.
    """
    hops = check(name, gateways)
    if hops[-1].result is not Result.OK:
        return hops
    replica = next(each.replica for each in gateways.statuses if each.peers)
    try:
        path = _path(gateways.namespace, replica, "probe")
        answer = await api.get(path, timeout=PROBE_TIMEOUT)
        steps = msgspec.convert(answer.get("steps"), list[ProbeStep])
    except (KubeError, msgspec.ValidationError) as error:
        steps = [ProbeStep("link", False, f"the gateway {replica} did not finish: {error}")]
    for step in (each for each in steps if each.hop not in skip):
        if step.ok is False:
            remedy = _filled(_HOP_REMEDIES.get(step.hop, _HOP_REMEDIES["dns"]), name)
            earlier = [hop for hop in hops if hop.name != step.hop]
            return [*earlier, Hop(step.hop, Result.BROKEN, step.detail, remedy)]
        hops.append(Hop(step.hop, Result.OK if step.ok else Result.UNTRIED, step.detail, None))
    return hops


def _filled(remedy: str, name: str) -> str:
    """Fill in the placeholders of a remedy's text for the peering `name`."""
    return remedy.format(name=name, label=GATEWAY_LABEL, again=remedies.peer_again(name))
