"""A request from the consumer's API server to a node's kubelet API, by the path that logs take."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from vk.copies.placeholders import is_placeholder
from vk.kube.api import Api
from vk.kube.dial import split_url
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import ENDPOINT_SLICES, NODES, PODS, Json
from vk.kube.status import deleting
from vk.liqo.nodes import ips_of
from vk.peering import remedies
from vk.peering.layout import full_name
from vk.peering.report import TunnelState
from vk.supervisors import discovery

TIMEOUT = 12.0  # Longer than vk and the hook wait for a dial, so that their error arrives.


class Outcome(Enum):
    ANSWERED = auto()
    NO_LOGS = auto()  # The kubelet API answered, but could not get the logs.
    NOT_ASKED = auto()  # The API server itself is out of reach, or would not pass it on.
    NO_SESSION = auto()  # The supervisor has no tunnel from the node.
    NO_ROUTE = auto()  # The API server dialled the node itself, and failed.
    UNTRUSTED = auto()  # The API server does not trust the node's certificate.
    REFUSED = auto()  # The kubelet API rejects the API server's credentials.
    SILENT = auto()  # The request was sent, and no answer came.


REACHED = (Outcome.ANSWERED, Outcome.NO_LOGS)
REMEDIES = {
    Outcome.NOT_ASKED: "Use credentials that may get nodes/proxy and pods/log.",
    Outcome.NO_SESSION: "That server has no tunnel from the node; `vk status` says why.",
    Outcome.NO_ROUTE: "The API server dials this node itself, as on plain Kubernetes or with "
    "egress-selector-mode disabled.",
    Outcome.UNTRUSTED: "Check that the node's address is its own, and that its certificate is "
    "from the kubernetes.io/kubelet-serving signer.",
    Outcome.REFUSED: "Bind the API server's kubelet client to the ClusterRole "
    "system:kubelet-api-admin, and check that the cluster's client CA signed it.",
    Outcome.SILENT: "Check that no firewall or NetworkPolicy drops traffic to the node's address "
    "and port, and read vk's log.",
}


@dataclass(frozen=True)
class Request:
    path: str
    params: dict[str, str] = field(default_factory=dict)
    pod: str | None = None  # NAMESPACE/NAME, if it asks for logs.
    running: bool = False  # Whether that container runs, and so must have logs.


@dataclass(frozen=True)
class ProbeResult:
    outcome: Outcome
    text: str = ""


def health_request(node: Json) -> Request | None:
    """Return a request for the node's /healthz, or None if the node has no IP.

    The API server cannot proxy to such a node, as it cannot resolve the node's name.
    """
    return Request(NODES.of(node, "proxy/healthz")) if ips_of(node) else None


def logs_request(pods: Sequence[Json]) -> Request | None:
    """Return a request for one byte of logs, from a running container if there is one."""
    if not pods:
        return None
    pod = max(
        pods,
        key=lambda pod: (bool(_running_container(pod)), pod["status"].get("phase") == "Running"),
    )
    running = _running_container(pod)
    params = {"container": running or pod["spec"]["containers"][0]["name"], "limitBytes": "1"}
    return Request(PODS.of(pod, "log"), params, full_name(pod), bool(running))


def vk_node_request(node: Json, pods: Sequence[Json]) -> Request | None:
    """Return a request for a vk node: if possible, one that vk can answer without the provider."""
    placeholders = [pod for pod in pods if is_placeholder(pod) and not deleting(pod)]
    return health_request(node) or logs_request(placeholders or pods)


def _running_container(pod: Json) -> str | None:
    """Name a running container of the pod. None if the pod is not Running, or is Terminating."""
    if pod["status"].get("phase") != "Running" or deleting(pod):
        return None
    statuses = pod["status"].get("containerStatuses") or []
    return next((each["name"] for each in statuses if "running" in each.get("state", {})), None)


def remedy(outcome: Outcome, name: str, *, installed: bool) -> str:
    """Return the remedy for a vk node. `installed` is false for a `vk run`."""
    if outcome is not Outcome.NO_ROUTE:
        return REMEDIES[outcome]
    advice = (
        "Let the servers reach the node's address on port 10250: check their route to pods and "
        "Services, and any NetworkPolicy. Or find another address that leads there."
        if installed
        else "Find an address of vk's machine that every server can reach, on vk's --port."
    )
    give = remedies.add_flags(name, "--node-ip ADDRESS", "nodeIp", installed=installed)
    return f"{REMEDIES[outcome]} {advice} {give}."


async def pods_on(consumer: Api, node: str) -> list[Json]:
    return await consumer.items(PODS.at(), {"fieldSelector": f"spec.nodeName={node}"})


async def ask(consumer: Api, request: Request) -> ProbeResult:
    """Send the request through the kubeconfig's address, and say how far it got."""
    try:
        await consumer.read("GET", request.path, params=request.params, timeout=TIMEOUT)
    except ApiError as error:
        return ProbeResult(outcome_of(error), _unwrapped(error.message))
    except KubeError as error:
        if isinstance(error, Unreachable) and error.sent:
            return ProbeResult(Outcome.SILENT, error.cause)
        return ProbeResult(Outcome.NOT_ASKED, str(error))
    return ProbeResult(Outcome.ANSWERED)


async def ask_server(consumer: Api, url: str, request: Request) -> ProbeResult:
    """Send the request through the API server at `url`, with the kubeconfig's credentials."""
    if url == consumer.server:
        return await ask(consumer, request)
    if consumer.access.insecure:  # The credentials could reach any host that has this address.
        return ProbeResult(Outcome.NOT_ASKED, "the kubeconfig verifies no server")
    async with Api(replace(consumer.access, server=url)) as direct:
        return await ask(direct, request)


def outcome_of(error: ApiError) -> Outcome:
    """Classify the API server's error, which gives the cause only in its text."""
    text = error.message
    if text.startswith(('Get "https://', "error trying to reach service")):
        if "proxy error from" in text:
            return Outcome.NO_SESSION
        if "x509:" in text:
            return Outcome.UNTRUSTED
        return Outcome.NO_ROUTE if "dial tcp" in text else Outcome.SILENT
    # The API server passes on a kubelet's answer to nodes/proxy as it is, so that has no reason.
    # It wraps an answer about logs in a Status whose message mentions pods/log.
    about_logs = "( pods/log " in text
    relayed = about_logs or not error.reason
    if error.status in (401, 403):
        return Outcome.REFUSED if relayed else Outcome.NOT_ASKED
    if error.status == 404:
        return Outcome.ANSWERED if relayed else Outcome.NOT_ASKED
    if error.status == 400:
        return Outcome.NO_ROUTE if "address not allowed" in text else Outcome.ANSWERED
    # Any other bare 5xx may be from a balancer in front of the API server.
    return Outcome.NO_LOGS if about_logs or "Internal error occurred" in text else Outcome.NOT_ASKED


def _unwrapped(text: str) -> str:
    """Return the kubelet's own words, where the API server has quoted them."""
    quoted = re.match(r'an error on the server \((".*")\) has prevented', text)
    with contextlib.suppress(ValueError):
        return str(json.loads(quoted[1])) if quoted else text
    return text


async def ask_any_server(
    consumer: Api, request: Request, tunnels: Sequence[TunnelState]
) -> ProbeResult:
    """Send the request, first through the servers that have a tunnel if only some have one.

    The kubeconfig may lead to a server that has none.
    """
    if not all(each.connected for each in tunnels):
        hosts = {split_url(f"//{each.server}")[0] for each in tunnels if each.connected}
        found = await consumer.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
        for url in discovery.servers_in(found or {}):
            if split_url(url)[0] in hosts:
                answer = await ask_server(consumer, url, request)
                if answer.outcome in REACHED:
                    return answer
    return await ask(consumer, request)
