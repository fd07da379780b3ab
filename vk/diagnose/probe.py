"""A request from the consumer's API server to a node's kubelet API, by the path that logs take."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from vk.copies.placeholders import idle_container, is_placeholder
from vk.errors import VkError
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.dial import split_url
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import ENDPOINT_SLICES, NODES, PODS, Json
from vk.kube.status import deleting
from vk.liqo.nodes import ips_of
from vk.peering import remedies
from vk.peering.layout import full_name
from vk.peering.names import PEERING_LABEL
from vk.peering.report import DaemonReport, TunnelState, read_report
from vk.supervisors import discovery

TIMEOUT = 12.0  # Longer than vk and the hook wait for a dial, so that their error arrives.
RETRY_SECONDS = 10.0  # A server learns of a new Node's address a moment after the CLI.
# Every cluster has these, and nobody has a reason to offload them.
PROBE_NAMESPACES = ("kube-public", "kube-node-lease", "kube-system")
NOTHING_TO_ASK = "the node {} has no IP, so it can be asked only about a pod. Start one on it."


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
    """A request for a vk node: if possible, one that vk can answer without the provider."""
    placeholders = [pod for pod in pods if is_placeholder(pod) and not deleting(pod)]
    return health_request(node) or logs_request(placeholders or pods)


def _running_container(pod: Json) -> str | None:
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
    try:
        await consumer.read("GET", request.path, params=request.params, timeout=TIMEOUT)
    except ApiError as error:
        return ProbeResult(outcome_of(error), _unwrapped(error.message))
    except KubeError as error:
        if isinstance(error, Unreachable) and error.sent:
            return ProbeResult(Outcome.SILENT, error.cause)
        return ProbeResult(Outcome.NOT_ASKED, str(error))
    return ProbeResult(Outcome.ANSWERED)


def outcome_of(error: ApiError) -> Outcome:
    """Classifies the API server's error, which gives the cause only in its text."""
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
    """The kubelet's own words, where the API server has quoted them."""
    quoted = re.match(r'an error on the server \((".*")\) has prevented', text)
    with contextlib.suppress(ValueError):
        return str(json.loads(quoted[1])) if quoted else text
    return text


async def reach_through_any_server(
    consumer: Api, name: str, tunnels: Sequence[TunnelState]
) -> None:
    """Like `reach_node` for an installed peering, but try servers that have a tunnel first.

    While some tunnels are missing, the kubeconfig may lead to a server that has none.
    """
    if not all(each.connected for each in tunnels):
        hosts = {split_url(f"//{each.server}")[0] for each in tunnels if each.connected}
        found = await consumer.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
        for url in discovery.servers_in(found or {}):
            if split_url(url)[0] in hosts:
                with contextlib.suppress(VkError):
                    async with Api(replace(consumer.access, server=url)) as direct:
                        return await reach_node(direct, name, may_create=True)
    return await reach_node(consumer, name, may_create=True, installed=True)


async def reach_node(
    consumer: Api, name: str, *, may_create: bool, installed: bool = False
) -> None:
    """Wait until a vk node's kubelet API answers the API server.

    Raises VkError after RETRY_SECONDS, or if there is nothing to ask. A node with no IP can be
    asked only about a pod. If it has none, as when vk has yet to make its mirror pod, `may_create`
    allows a temporary pod, in a namespace that is not offloaded.
    """
    node = await consumer.get(NODES.named(name))
    deadline, backoff = asyncio.get_running_loop().time() + RETRY_SECONDS, Backoff()
    async with contextlib.AsyncExitStack() as stack:
        while True:
            # Chosen afresh, since the pod of the last try may be gone.
            request = health_request(node) or vk_node_request(node, await pods_on(consumer, name))
            if request is None and may_create:
                pod = await stack.enter_async_context(_probe_pod(consumer, node))
                request = logs_request([pod])
            if request is None:
                raise VkError(NOTHING_TO_ASK.format(name))
            if (answer := await ask(consumer, request)).outcome in REACHED:
                return
            if asyncio.get_running_loop().time() > deadline:
                raise VkError(
                    f"a request from the API server did not reach the node {name}: "
                    f"{answer.text}. {remedy(answer.outcome, name, installed=installed)}"
                )
            await backoff.wait()


@contextlib.asynccontextmanager
async def _probe_pod(consumer: Api, node: Json) -> AsyncIterator[Json]:
    """Keep a temporary pod on the node. vk does not run it, but answers a request for logs."""
    name = node["metadata"]["name"]
    offloaded = read_report(DaemonReport, node).namespaces
    free = [each for each in PROBE_NAMESPACES if each not in offloaded]
    if not free:
        raise VkError(NOTHING_TO_ASK.format(name))
    container = idle_container("probe")
    pod = PODS.new(
        {"namespace": free[0], "name": f"vk-probe-{name}", "labels": {PEERING_LABEL: name}},
        spec={"nodeName": name, "automountServiceAccountToken": False, "containers": [container]},
    )
    created = await consumer.create(PODS.at(free[0]), pod)
    try:
        yield created
    finally:
        await consumer.delete(PODS.of(created), uid=created["metadata"]["uid"], grace=0)
