"""The one list of a peering's conditions, which `vk status`, `vk doctor` and the waits all read.

It joins the conditions that vk and the agent report with those that only a command can see. The
most basic come first, so the first that fails is the one to blame.
"""

import re
from enum import StrEnum

import msgspec
from msgspec import UNSET

from vk.diagnose import installation, network, not_running, probe, scheduling, snapshot
from vk.diagnose.findings import Finding, Hop, Kind, Result
from vk.diagnose.installation import Installation, if_allowed
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.errors import NOT_REACHED, VkError, listed
from vk.kube.api import Api
from vk.kube.resources import CONFIG_MAPS, Json
from vk.kube.status import condition
from vk.node.agent_health import report_in
from vk.peering import layout, release, remedies
from vk.peering.conditions import Condition, Type
from vk.peering.layout import annotations_of, full_name
from vk.peering.names import UNPEERING_ANNOTATION
from vk.peering.report import AgentReport, DaemonReport, RelayReport

NAMED_CACHES = 3
FIREWALL = (
    "If the consumer is from kube-hetzner, its default firewall blocks outbound 6443: "
    "open that with extra_firewall_rules."
)


class Seen(StrEnum):
    """The conditions that a command works out by itself. `Type` has those that are reported."""

    ACTIVE = "PeeringActive"  # No `vk unpeer` has begun.
    RELEASE = "ReleaseDeployed"  # Helm's last operation has finished.
    OBJECTS = "ObjectsPresent"  # Each object of the chart exists.
    TOKENS = "TokensValid"  # No pod holds the token of a ServiceAccount that was deleted.
    KEYS = "KeysStored"  # The node's keys are in their Secret.
    ROLLOUT = "RolloutComplete"  # Each Deployment has replaced its old pods.
    RUNNING = "Running"  # vk or the hook runs, and has registered its Node.
    APPLIED = "OptionsApplied"  # The options in force are the release's.
    PROVIDER = "ProviderReachable"  # The provider answers vk, and does not refuse it.
    NODE = "NodeReady"  # The Node is Ready.
    TUNNELS = "TunnelsConnected"  # Every server has a tunnel.
    CACHES = "CacheCurrent"  # No watch has been behind its cluster for 20 s.
    SCHEDULABLE = "Schedulable"  # No cordon, taint or lack of capacity keeps pods off.
    PLACEMENT = "WebhookPlaces"  # A new pod gets the place that --place gives it.
    NETWORK = "NetworkReady"  # A gateway is ready, has a link and can write its slices.
    LOGS = "LogsReachable"  # A real request reached the kubelet API.
    CONNECTIONS = "NetworkReachable"  # A real connection crossed the link.


# The doctor's hops go into these in more detail.
ON_THE_PATH = (Seen.RUNNING, Seen.PROVIDER, Seen.NODE, Seen.TUNNELS, Seen.NETWORK)


def text(failing: Condition) -> str:
    """Return a condition's message and remedy as sentences."""
    return f"{failing.message.rstrip('.')}. {failing.remedy}".strip()


def as_finding(failing: Condition) -> Finding:
    """Convert a condition into one of the doctor's problems, named by the type's first word."""
    name = re.split(r"(?<=.)(?=[A-Z])", failing.type)[0].lower()
    if failing.type == Seen.SCHEDULABLE:
        name = failing.reason if failing.reason == "RuntimeClass" else failing.reason.lower()
    return Finding(name, failing.message, failing.remedy)


def is_partial(failing: Condition) -> bool:
    """Whether --allow-partial accepts the failure, with which only some logs and exec fail."""
    return failing.reason in ("SomeMissing", "NoRoute")


async def of_peering(consumer: Api, name: str) -> list[Condition]:
    """Read a peering's conditions in the consumer, cheaply enough to poll."""
    seen = await snapshot.glance(consumer, name)
    return of_node(seen, seen.virtual_nodes[0])


async def of_provider(api: Api, name: str, namespace: str) -> list[Condition]:
    """Read the conditions of the provider's release and its agent, cheaply enough to poll."""
    return await of_agent(api, await installation.read(api, name, namespace, each_object=False))


async def of_agent(api: Api, there: Installation) -> list[Condition]:
    """Return the conditions of the provider's release, and those that its agent reports."""
    path = CONFIG_MAPS.at(there.namespace, layout.status_name(there.name))
    report = report_in(await if_allowed(api.find(path), None)) or AgentReport()
    return [*of_release(there), *_options(there, report.observed, "the agent"), *report.conditions]


async def probed(consumer: Api, name: str) -> list[Condition]:
    """Send a request by the path that logs take and, with --network, a connection each way."""
    (virtual,) = (await snapshot.glance(consumer, name)).virtual_nodes
    found = [await _logs_reachable(consumer, virtual)]
    if virtual.gateways:
        # A user's own pod that cannot be reached, or a node that is down, is no fault of vk's.
        skipped = "to-pod", "routers", "ports"
        hops = await network.follow(consumer, name, virtual.gateways, skipped)
        found.append(of_hops(Seen.CONNECTIONS, hops))
    return found


async def _logs_reachable(consumer: Api, virtual: VirtualNode) -> Condition:
    """Return the condition of whether a request from the API server reaches the node."""
    # In the chart's pods, vk gives the Node the address of its Service or of its pod.
    if not (request := probe.health_request(virtual.node or {})):
        message = f"the node {virtual.name} has no address"
        return Condition(Seen.LOGS, False, "NoAddress", message, "See `vk doctor`.")
    answer = await probe.ask_any_server(consumer, request, virtual.report.tunnels)
    if answer.outcome in probe.REACHED:
        return Condition(Seen.LOGS, True)
    reason = "NotReached" if virtual.report.tunnels else "NoRoute"
    message = f"a request from the API server did not reach the node {virtual.name}: {answer.text}"
    remedy = probe.remedy(answer.outcome, virtual.name, installed=True)
    return Condition(Seen.LOGS, False, reason, message, remedy)


def of_node(seen: Snapshot, virtual: VirtualNode) -> list[Condition]:
    """Return a virtual node's conditions, as far as the consumer shows them."""
    found = [*_unpeering(virtual), *_installed(virtual), running := _running(seen, virtual)]
    report = virtual.report
    if running.ok:
        if isinstance(report, DaemonReport):
            found += [*_reported(virtual, report), *_provider(virtual)]
        found += [_node_ready(virtual.node), *_tunnels(seen, virtual)]
        if isinstance(report, DaemonReport):
            found.append(_caches(report.stale or []))
    elif virtual.installation:
        found += _options(virtual.installation, None, "vk")
    if virtual.kind is Kind.VK and virtual.node:
        found += _schedulable(virtual)
    if problem := virtual.placement_problem:
        remedy = virtual.installation.restore if virtual.installation and running.ok else ""
        found.append(Condition(Seen.PLACEMENT, False, "NotPlaced", problem, remedy))
    if virtual.gateways:
        found.append(of_hops(Seen.NETWORK, network.check(virtual.name, virtual.gateways)))
    return found


def of_hops(type: Seen, hops: list[Hop]) -> Condition:
    """Return a condition that fails with the first broken hop."""
    if not (broken := next((hop for hop in hops if hop.result is Result.BROKEN), None)):
        return Condition(type, True)
    reason = broken.name.title().replace("-", "")
    # Gateways and routers take a while to start and to link, and cannot tell that from a fault.
    starting = broken.name in ("gateway", "link", "to-pod-ip", "from-pod-ip")
    return Condition(type, False, reason, broken.detail, broken.remedy or "", starting)


def of_release(there: Installation) -> list[Condition]:
    """Return the conditions of Helm's record, the chart's objects and their rollout."""
    return [*_helm(there), _objects(there), *_tokens(there), _rollout(there)]


def _helm(there: Installation) -> list[Condition]:
    """Return ReleaseDeployed, or nothing if Helm has no record that the user may read."""
    status = there.helm_status
    what = f"the {there.side}'s Helm release {there.namespace}/{there.release or there.name}"
    if status is None and not there.release and there.missing:
        ending = f" Or remove what is left with `vk unpeer {there.name}`."
        remedy = f"Repeat the command that installs the peering.{ending}"
        return [Condition(Seen.RELEASE, False, "NotInstalled", f"{what} is not installed", remedy)]
    if status in (None, "unknown"):
        return []
    if status == "deployed":
        return [Condition(Seen.RELEASE, True)]
    remedy = "Repeat the command that changed it last."
    if status == "failed":
        message = f"the last change of {what} failed, and may be partly in force"
        return [Condition(Seen.RELEASE, False, "Failed", message, remedy)]
    message = f"{what} is {status}, so a command is at work on it or was interrupted"
    return [Condition(Seen.RELEASE, False, "Pending", message, remedy, progressing=True)]


def _objects(there: Installation) -> Condition:
    """Return the condition of whether all of the chart's objects exist in the cluster."""
    if not there.missing:
        return Condition(Seen.OBJECTS, True)
    message = f"the {there.side} lacks the {', the '.join(map(str, there.missing))}"
    return Condition(Seen.OBJECTS, False, "Missing", message, there.restore)


def _tokens(there: Installation) -> list[Condition]:
    """Return a failed condition if pods hold tokens of a ServiceAccount that was replaced."""
    if not (names := [pod["metadata"]["name"] for pod in there.dead_tokens]):
        return []
    message = f"the ServiceAccount of {listed(names)} was made again, which has ended their tokens"
    command = f"`kubectl --namespace {there.namespace} delete pod {' '.join(names)}`"
    remedy = f"Run {command} in the {there.side}."
    return [Condition(Seen.TOKENS, False, "AccountReplaced", message, remedy)]


def _rollout(there: Installation) -> Condition:
    """Return the condition of whether the release's Deployments have rolled out."""
    if not (late := [full_name(each) for each in there.deployments if not _is_updated(each)]):
        return Condition(Seen.ROLLOUT, True)
    message = f"the {there.side} has yet to roll out {listed(late)}"
    if stuck := next(filter(None, map(not_running.cannot_start, there.pods)), None):
        message, remedy = f"{message}: {stuck.detail}", stuck.remedy or ""
        return Condition(Seen.ROLLOUT, False, "PodCannotStart", message, remedy, progressing=True)
    remedy = f"If this lasts, see the pods in {there.namespace}."
    return Condition(Seen.ROLLOUT, False, "InProgress", message, remedy, progressing=True)


def _is_updated(deployment: Json) -> bool:
    """Whether the Deployment has all its pods, and none from an earlier template."""
    status = deployment.get("status") or {}
    counts = {status.get("replicas", 0), status.get("updatedReplicas", 0)}
    observed = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return observed and counts == {deployment["spec"]["replicas"]}


def _options(there: Installation, observed: str | None, who: str) -> list[Condition]:
    """Say whether the options can be read and, unless `observed` is None, whether they apply."""
    if not there.options:
        return []
    try:
        release.read_options(there.name, there.options)
    except VkError as error:
        message = f"the ConfigMap {full_name(there.options)} cannot be read: {error}".rstrip(".")
        return [Condition(Type.OPTIONS, False, "Unreadable", message, there.restore)]
    if observed is None:
        return []
    if observed == release.version_of(there.options):
        return [Condition(Seen.APPLIED, True)]
    message = f"{who} has not applied the release's latest options yet"
    remedy = f"If this lasts, read the log of its pods in {there.namespace}."
    return [Condition(Seen.APPLIED, False, "Pending", message, remedy, progressing=True)]


def _unpeering(virtual: VirtualNode) -> list[Condition]:
    """Return a failed condition if `vk unpeer` has marked or cordoned the Node."""
    if not annotations_of(virtual.node).keys() & {UNPEERING_ANNOTATION, layout.CORDON_ANNOTATION}:
        return []
    name = virtual.name
    remedy = f"Finish `vk unpeer {name}`, or run {remedies.peer_again(name)} to keep the peering."
    return [Condition(Seen.ACTIVE, False, "Unpeering", "it is being unpeered", remedy)]


def _installed(virtual: VirtualNode) -> list[Condition]:
    """Return the conditions of the consumer's release, or nothing for a `vk run`."""
    if not (home := virtual.installation):
        return []
    if virtual.is_older:  # Its chart has no options ConfigMap.
        return [*_helm(home), _rollout(home)]
    found = of_release(home)
    if virtual.has_keys is False and home.release:
        secret = f"{home.namespace}/vk-{home.name}-keys"
        message = f"the Secret {secret} lacks the node's keys, so no new pod of vk can start"
        remedy = f"Run `vk enrol {home.name} --state-secret {secret}`. No pod is restarted."
        found.append(Condition(Seen.KEYS, False, "Missing", message, remedy))
    return found


def _running(seen: Snapshot, virtual: VirtualNode) -> Condition:
    """Return the condition of whether vk or the hook is running for the node."""
    if not (unserved := seen.why_unserved(virtual)):
        return Condition(Seen.RUNNING, True)
    starting = bool(virtual.installation and virtual.installation.pods_of("node"))
    remedy = f"`vk doctor {virtual.name}` finds out why."
    if virtual.node is None:
        message = f"there is no Node yet: {unserved}"
        return Condition(Seen.RUNNING, False, "NoNode", message, remedy, starting)
    return Condition(Seen.RUNNING, False, "NotRunning", unserved, remedy, starting)


def _reported(virtual: VirtualNode, report: DaemonReport) -> list[Condition]:
    """Return the conditions in vk's report, and whether vk has applied the latest options."""
    found = [_with_firewall(each) for each in report.conditions or []]
    can_read = all(each.ok for each in found if each.type == Type.OPTIONS)
    if virtual.installation and can_read and report.observed is not UNSET:
        found += _options(virtual.installation, report.observed, "vk")
    return found


def _with_firewall(reported: Condition) -> Condition:
    """Add advice on firewalls to a condition that says the provider's port 6443 is not reached."""
    if reported.ok or FIREWALL in reported.remedy or not _may_be_firewall(reported.message):
        return reported
    remedy = f"{reported.remedy} {FIREWALL}".strip()
    if "--dial-from" not in remedy:
        remedy += " Or let the provider dial, with --dial-from provider."
    return msgspec.structs.replace(reported, remedy=remedy)


def _may_be_firewall(error: str) -> bool:
    """Whether the error says that the provider cannot be reached on port 6443."""
    return bool(re.search(r"cannot reach the provider at \S+:6443\b", error))


def provider_remedy(virtual: VirtualNode) -> str:
    """Return the advice for a provider that does not answer vk, or is not trusted."""
    remedy = "Check that the provider and its nodes are up, and that vk can reach it."
    if virtual.installation and virtual.installation.values.get("dialFrom") == "provider":
        return "Check that the provider is up, and that its agent can reach the consumer's API."
    if _may_be_firewall(virtual.provider.error or ""):
        remedy += f" {FIREWALL}"
    if virtual.installed and virtual.provider.reason in NOT_REACHED:
        remedy += (
            " Or give --remote-server with an address that vk can reach, or let the provider dial "
            f"instead: {remedies.peer_again(virtual.name, '--dial-from provider')}."
        )
    return remedy


def _provider(virtual: VirtualNode) -> list[Condition]:
    """Return the condition of whether vk reaches the provider, or none if that is unknown."""
    if not (error := virtual.provider.error):
        return [Condition(Seen.PROVIDER, True)] if virtual.provider.reachable else []
    reason = virtual.provider.reason or ""
    remedy = provider_remedy(virtual) if reason in NOT_REACHED else "See `vk doctor`."
    return [Condition(Seen.PROVIDER, False, reason, error, remedy)]


def _node_ready(node: Json | None) -> Condition:
    """Return the condition of whether the Node is Ready and free of the not-ready taint."""
    ready = condition(node, "Ready")
    taints = [each["key"] for each in (node or {}).get("spec", {}).get("taints") or []]
    if ready.get("status") != "True":
        reason, message = ready.get("reason", "NoStatus"), ready.get("message")
    elif scheduling.NOT_READY_TAINT in taints:
        reason, message = "Tainted", f"the Node still has the taint {scheduling.NOT_READY_TAINT}"
    else:
        return Condition(Seen.NODE, True)
    message = message or "the Node is not Ready"
    return Condition(Seen.NODE, False, reason, message, "See `vk doctor`.", progressing=True)


def _tunnels(seen: Snapshot, virtual: VirtualNode) -> list[Condition]:
    """Return the condition of whether every server has a tunnel, or none if none is needed."""
    report, tunnels = virtual.report, seen.tunnels(virtual)
    errors = []
    if isinstance(report, RelayReport):
        errors += [report.certificate_error, report.kubelet_error]
    errors.append(too_few := seen.too_few_tunnels(virtual))
    if missing := [f"{each.server} ({each.error})" for each in tunnels if not each.connected]:
        errors.append(f"no tunnel to {', '.join(missing)}")
    if not any(errors):
        return [Condition(Seen.TUNNELS, True)] if tunnels else []
    message = "; ".join(filter(None, errors))
    if not missing and not too_few:
        remedy = f"`vk doctor {virtual.name}` finds out why."
        return [Condition(Seen.TUNNELS, False, "HookFailing", message, remedy)]
    if len(missing) < len(tunnels):
        remedy = (
            "Logs and exec fail through there. Let vk reach every server, or accept that with "
            "--allow-partial."
        )
        return [Condition(Seen.TUNNELS, False, "SomeMissing", message, remedy)]
    remedy = "Let vk reach the servers, or name their supervisors with --supervisor."
    return [Condition(Seen.TUNNELS, False, "NoTunnel", message, remedy, not report.tunnels)]


def _caches(stale: list[str]) -> Condition:
    """Return the condition of whether vk's watch caches are current, naming the stale ones."""
    if not stale:
        return Condition(Seen.CACHES, True)
    more = " and others" * (len(stale) > NAMED_CACHES)
    return Condition(
        Seen.CACHES,
        False,
        "Stale",
        f"vk's cache of {', '.join(stale[:NAMED_CACHES])}{more} is stale, so it misses changes",
        "vk keeps listing them again. If this lasts, its log says why: check its rights, and "
        "that the API server is well.",
        progressing=True,
    )


def _schedulable(virtual: VirtualNode) -> list[Condition]:
    """Return a condition for each thing that keeps pods off, with its name as the reason."""
    restore = virtual.installation.restore if virtual.installation else None
    found = scheduling.obstacles(virtual.node or {}, virtual.runtime_class, restore)
    return [
        Condition(Seen.SCHEDULABLE, False, f.name[0].upper() + f.name[1:], f.detail, f.remedy)
        for f in found
    ] or [Condition(Seen.SCHEDULABLE, True)]
