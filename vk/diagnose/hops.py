"""The doctor's verdict on each hop of a logs request. Pure functions of its observations."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from vk.diagnose import conditions, probe
from vk.diagnose.findings import Hop, Kind, Result, Verdict
from vk.diagnose.probe import REACHED, REMEDIES, Outcome, ProbeResult, Request
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.errors import Reason
from vk.liqo.nodes import ips_of, port_of
from vk.peering import remedies
from vk.peering.report import DaemonReport, RelayReport

OK, BROKEN, UNTRIED = Result.OK, Result.BROKEN, Result.UNTRIED

WHY_502 = (
    "k3s and RKE2 reach a kubelet only through a tunnel that its node opens. Liqo opens none, "
    "so logs and exec fail with `proxy error ... code 502: 502 Bad Gateway`"
)
NO_POD = "Start a pod on the node, and run this again."


@dataclass(frozen=True)
class Observations:
    """All that the doctor has found out about one node."""

    snapshot: Snapshot
    virtual: VirtualNode
    now: datetime
    # A request to the kubelet API through each API server. Empty if there was none to send.
    probes: dict[str, ProbeResult] = field(default_factory=dict)
    logs: tuple[Request, ProbeResult] | None = None  # A request for an offloaded pod's logs.
    pods_with_same_ip: list[str] = field(default_factory=list)  # vk's own pods are left out.
    # These two are checked only when vk or the hook is not running, and may not be found.
    keys: Verdict | None = None
    pod: Verdict | None = None

    def through(self, *outcomes: Outcome) -> dict[str, ProbeResult]:
        """Return the probes that had one of these outcomes, by API server."""
        return {url: each for url, each in self.probes.items() if each.outcome in outcomes}


def check(seen: Observations) -> list[Hop]:
    """Judge each hop in turn, up to the first that is broken.

    A hop takes its name from its function, so renaming one of those changes the doctor's output.
    """
    rules: list[Callable[[Observations], Verdict]] = [address, tunnel, kubelet, provider]
    if seen.virtual.kind is Kind.VK:
        rules = [certificate, process, *rules]
    hops = []
    for rule in rules:
        verdict = rule(seen)
        hops.append(Hop(rule.__name__, verdict.result, verdict.detail, verdict.remedy))
        if verdict.result is BROKEN:
            break
    return hops


def certificate(seen: Observations) -> Verdict:
    """Check that the node's client and serving certificates are valid."""
    virtual = seen.virtual
    if seen.keys:
        return seen.keys
    client, serving = virtual.report.certificates.client, virtual.report.certificates.serving
    if client and datetime.fromisoformat(client) < seen.now:
        return Verdict(
            BROKEN,
            f"the node's certificate expired at {client}",
            f"Run `vk enrol {virtual.name} --state-secret {home.namespace}/vk-{home.name}-keys`. "
            "No pod is restarted."
            if (home := virtual.installation)
            else f"Run `vk enrol {virtual.name}` with vk's --state-dir or --state-secret. "
            "No pod is restarted.",
        )
    if not virtual.live:
        return Verdict(
            UNTRIED,
            "vk is away, and its keys are neither in the consumer nor in their usual folder",
            "If they are on this machine, give --state-dir.",
        )
    if not serving or datetime.fromisoformat(serving) < seen.now:
        return Verdict(
            BROKEN,
            f"the serving certificate expired at {serving}"
            if serving
            else "the node has no serving certificate",
            f"Approve its request: see `kubectl get csr -l vk/peering={virtual.name}`. "
            "If there is none, vk's log says why.",
        )
    return Verdict(OK, f"valid until {min(filter(None, (client, serving)))}")


def process(seen: Observations) -> Verdict:
    """Check that vk is running and renews the node's Lease."""
    virtual = seen.virtual
    spec = (virtual.lease or {}).get("spec", {})
    if virtual.live and isinstance(virtual.report, DaemonReport):
        return Verdict(OK, f"vk {virtual.report.version} runs as {spec['holderIdentity']}")
    when = f"it was last heard at {spec['renewTime'][:19]}Z" if "renewTime" in spec else None
    return seen.pod or Verdict(
        BROKEN,
        f"{seen.snapshot.why_unserved(virtual)}; {when or 'it has never been heard'}",
        f"It has no pod. See `kubectl describe deployments -A -l vk/peering={virtual.name}`."
        if virtual.installed
        else f"Start `vk run {virtual.name}`, or read its log.",
    )


def address(seen: Observations) -> Verdict:
    """Check that the Node has a usable address, which no other node or pod shares."""
    virtual, node = seen.virtual, seen.virtual.node or {}
    ips, port, routed = ips_of(node), port_of(node), virtual.distro != "kubernetes"
    if not ips and virtual.kind is Kind.VK and routed:
        return Verdict(OK, "the node has no IP, so supervisors route by its name")
    if not ips or not port:
        remedy = "Check that its virtual kubelet is running."
        return Verdict(BROKEN, "the Node gives no IP address and kubelet port", remedy)
    # A supervisor routes each IP to one node's tunnel, so there a different port does not help.
    others = [
        f"the node {other['metadata']['name']}"
        for other in seen.snapshot.nodes
        if other["metadata"]["name"] != virtual.name
        and ips[0] in ips_of(other)
        and (routed or port_of(other) == port)
    ]
    if others := others + [f"the pod {pod}" for pod in seen.pods_with_same_ip]:
        command = "`vk peer` (in the chart: nodeIp)" if virtual.installed else "`vk run`"
        flag = f"the --node-ip of {command}"
        return Verdict(
            BROKEN,
            f"{ips[0]} is also the address of {' and '.join(others)}, "
            "so requests for one go to the other",
            "Delete the other if it is a leftover. Otherwise give each its own address"
            + (f": change or leave out {flag}." if virtual.kind is Kind.VK else "."),
        )
    return Verdict(OK, f"{ips[0]}, port {port}, is this node's alone")


def tunnel(seen: Observations) -> Verdict:
    """Check that every server that needs a tunnel from the node has one."""
    snapshot, virtual = seen.snapshot, seen.virtual
    reached, no_session = seen.through(*REACHED), seen.through(Outcome.NO_SESSION)
    if virtual.distro == "kubernetes" or seen.through(Outcome.NO_ROUTE):
        return Verdict(OK, "none is used: the API server dials this node itself")
    if unserved := snapshot.why_unserved(virtual):
        if reached and not no_session:
            return Verdict(OK, "vk holds none, and requests arrive without one")
        return _not_served(seen, unserved)
    report = virtual.report
    if isinstance(report, RelayReport) and not report.certificates.client and not reached:
        cause = report.certificate_error or "the hook is waiting for a certificate"
        return Verdict(BROKEN, cause, "See `kubectl get csr -l vk/hook=liqo`.")
    states = snapshot.tunnels(virtual)
    # A server that a probe got through has a tunnel, whatever the report says.
    working = {snapshot.supervisor(virtual, url) for url in reached}
    missing = [each for each in states if not each.connected and each.server not in working]
    if missing and not (snapshot.servers and reached.keys() >= set(snapshot.servers)):
        causes = "; ".join(f"{each.server} ({each.error})" for each in missing)
        return Verdict(
            BROKEN,
            f"no tunnel to {len(missing)} of {len(states)} servers, so logs and exec through "
            f"them fail with a 502: {causes}",
            _tunnel_remedy(missing[0].reason or None, next((s.via for s in states if s.via), None)),
        )
    too_few = snapshot.too_few_tunnels(virtual)
    if no_session or too_few:
        refusing = f"{', '.join(map(_host_port, no_session))} answered 502, having no session"
        return Verdict(
            BROKEN,
            "; ".join(filter(None, (refusing if no_session else None, too_few))),
            "Each server needs a tunnel of its own: leave --supervisor out, or give it once for "
            "each server. A load balancer's address reaches only one.",
        )
    return Verdict(OK, f"{len(states) - len(missing)} of {len(states)} servers")


def _not_served(seen: Observations, unserved: str) -> Verdict:
    """Return the broken verdict, with its remedy, for a node that the Liqo hook does not serve."""
    if seen.virtual.refusal:
        return Verdict(BROKEN, unserved, "If it is a virtual kubelet, correct what it reports.")
    if seen.pod:
        return Verdict(BROKEN, f"{WHY_502}. Of the hook, {seen.pod.detail}", seen.pod.remedy)
    running = any(hook.live for hook in seen.snapshot.hooks)
    return Verdict(
        BROKEN,
        f"{WHY_502}. vk's hook opens one for it, but {unserved}",
        "Run `vk liqo install` with a --selector that matches it."
        if running
        else "Run `vk liqo install`. It changes nothing in Liqo.",
    )


def _tunnel_remedy(reason: Reason | None, shared: str | None) -> str:
    if reason is Reason.DENIED:
        return "That server rejects the node's certificate. Check its clock and its client CA."
    if reason is Reason.UNTRUSTED:
        return "Add that address to the server's tls-san, or give --supervisor-tls-name."
    if reason is Reason.BAD_RESPONSE:
        return "Check that this is a supervisor's address, and that --distro is right."
    return (f"The shared address {shared} leads to one server only. " if shared else "") + (
        "Check that each server is up, and open that TCP port to vk in every firewall between. "
        "If vk reaches the servers at other addresses, give --supervisor once for each."
    )


def kubelet(seen: Observations) -> Verdict:
    """Check that the probes through each API server reached the node's kubelet API."""
    virtual = seen.virtual
    if not seen.probes:
        return Verdict(UNTRIED, "a node with no IP can be asked only about a pod", NO_POD)
    unasked = seen.through(Outcome.NOT_ASKED)
    for url, answer in seen.probes.items():
        if answer.outcome in (*REACHED, Outcome.NOT_ASKED):
            continue
        if answer.outcome is Outcome.SILENT and virtual.provider.error:
            return Verdict(UNTRIED, "the request may be waiting for the provider")
        remedy = probe.remedy(answer.outcome, virtual.name, installed=virtual.installed)
        if answer.outcome is Outcome.SILENT and virtual.live and virtual.kind is Kind.LIQO:
            remedy = (
                "The hook must reach the Node's address, which is a pod's. Check that the virtual "
                "kubelet runs, that no NetworkPolicy stops the hook, and that the hook is in "
                "the cluster."
            )
        elif answer.outcome is Outcome.NO_ROUTE and virtual.kind is Kind.LIQO:
            remedy = "Check that the virtual kubelet runs, and that the servers can reach pods."
        return Verdict(BROKEN, f"a request through {_host_port(url)} failed: {answer.text}", remedy)
    reached = ", ".join(map(_host_port, seen.through(*REACHED)))
    causes = "; ".join(f"{_host_port(url)} ({each.text})" for url, each in unasked.items())
    if not reached:
        return Verdict(UNTRIED, f"could not ask {causes}", REMEDIES[Outcome.NOT_ASKED])
    return Verdict(OK, f"answered through {reached}" + (f"; not tried: {causes}" * bool(causes)))


def provider(seen: Observations) -> Verdict:
    """Check that the provider answers, and sends an offloaded pod's logs."""
    virtual, error = seen.virtual, seen.virtual.provider.error
    denied = virtual.provider.reason is Reason.DENIED
    request, answer = seen.logs or (Request(""), ProbeResult(Outcome.NOT_ASKED))
    pod, harmless = request.pod, [Outcome.ANSWERED, Outcome.NOT_ASKED]
    if virtual.kind is Kind.LIQO and not request.running:
        harmless.append(Outcome.NO_LOGS)  # Liqo answers 500 for any pod that it does not run.
    if not error and answer.outcome not in harmless:
        error = f"the logs of {pod} cannot be had: {answer.text}"
        # The kubelet API's errors are shown by kubectl, so they carry no code.
        denied = any(f"the provider answered {status}" in answer.text for status in (401, 403))
    if error and virtual.kind is Kind.LIQO:
        return Verdict(BROKEN, error, "The rest of the path is Liqo's: see `liqoctl info`.")
    if error and denied and virtual.guest:
        remedy = (
            f"Run `vk unpeer {virtual.name} --force` to remove the node. To keep it, ask the "
            "provider's admin for a new invitation, and give that to `vk peer` with --reuse-values."
        )
        return Verdict(BROKEN, error, remedy)
    if error and denied:
        return Verdict(
            BROKEN,
            error,
            "The provider has withdrawn vk's credentials or rights. "
            + (
                f"{remedies.repair(virtual.name, installed=True)} as its admin."
                if virtual.installed
                else "Give `vk run` a --remote-kubeconfig that has them."
            ),
        )
    if error:
        return Verdict(BROKEN, error, conditions.provider_remedy(virtual))
    if answer.outcome is Outcome.ANSWERED and not answer.text:
        return Verdict(OK, f"it sent the logs of {pod}")
    why = f"{pod} gave no logs: {answer.text}" if pod else "there is no pod to ask for logs"
    known = "it answers vk, but " if virtual.kind is Kind.VK else ""
    return Verdict(UNTRIED, known + why, NO_POD)


def _host_port(url: str) -> str:
    return url.removeprefix("https://")
