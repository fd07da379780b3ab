"""The doctor's verdict on each hop of a logs request, from what it has seen. Pure functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vk.diagnose import probe
from vk.diagnose.probe import REACHED, REMEDIES, Answer, Outcome, Request
from vk.diagnose.status import shortfall
from vk.diagnose.survey import Subject, Survey, seconds_since
from vk.kube.resources import Json
from vk.liqo.nodes import ips_of, port_of

OK, BROKEN, UNTRIED = "ok", "broken", "untried"

WHY_502 = (
    "k3s and RKE2 reach a kubelet only through a tunnel that its node opens. Liqo opens none, "
    "so logs and exec fail with `proxy error ... code 502: 502 Bad Gateway`"
)
NO_POD = "Start a pod on the node, and run this again."
STARTS = {  # By where the chart runs vk.
    None: "Start `vk run {0}`, or read its log.",
    "consumer": "It has no pod. See `kubectl describe deployments -A -l vk/peering={0}`.",
    "provider": "Read its pods' log in the provider: `kubectl get pods -A -l vk/peering={0}`.",
}


@dataclass(frozen=True)
class Verdict:
    result: str
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Evidence:
    survey: Survey
    subject: Subject
    keys: Verdict | None  # On the stored keys, if vk is away and they are within reach.
    process: Verdict | None  # On its pod, if it is away and has one in the consumer.
    squatters: list[str]  # Pods, not vk's own, that have the node's address.
    answers: dict[str, Answer]  # By API server; none if there is nothing to ask the node.
    logs: tuple[Request, Answer] | None  # For the logs of a pod that is no placeholder.

    def through(self, *outcomes: Outcome) -> dict[str, Answer]:
        return {url: each for url, each in self.answers.items() if each.outcome in outcomes}


def judge(seen: Evidence) -> Iterator[Json]:
    """Each hop in turn, up to the first that is broken."""
    own: list[Callable[[Evidence], Verdict]] = [certificate, process]
    for hop in [*(own if seen.subject.kind == "vk" else []), address, tunnel, kubelet, provider]:
        verdict = hop(seen)
        yield {"name": hop.__name__, **vars(verdict)}
        if verdict.result == BROKEN:
            return


def certificate(seen: Evidence) -> Verdict:
    subject = seen.subject
    if seen.keys:
        return seen.keys
    expiry = subject.report.get("certificates", {})
    client, serving = expiry.get("client"), expiry.get("serving")
    if client and seconds_since(client) > 0:
        return Verdict(
            BROKEN,
            f"the node's certificate expired at {client}",
            f"Repeat your `vk peer {subject.name}` or `helm upgrade`. No pod is restarted."
            if subject.run_on
            else f"Run `vk enrol {subject.name}` with vk's --state-dir or --state-secret. "
            "No pod is restarted.",
        )
    if not subject.live:
        return Verdict(
            UNTRIED,
            "vk is away, and its keys are neither in the consumer nor in their usual folder",
            "If they are on this machine, give --state-dir.",
        )
    if not serving or seconds_since(serving) > 0:
        return Verdict(
            BROKEN,
            f"the serving certificate expired at {serving}"
            if serving
            else "the node has no serving certificate",
            f"Approve its request: see `kubectl get csr -l vk/peering={subject.name}`. "
            "If there is none, vk's log says why.",
        )
    return Verdict(OK, f"valid until {min(filter(None, (client, serving)))}")


def process(seen: Evidence) -> Verdict:
    subject = seen.subject
    spec = (subject.lease or {}).get("spec", {})
    if subject.live:
        return Verdict(OK, f"vk {subject.report.get('version')} runs as {spec['holderIdentity']}")
    when = f"it was last heard at {spec['renewTime'][:19]}Z" if "renewTime" in spec else None
    return seen.process or Verdict(
        BROKEN,
        f"{seen.survey.absence(subject)}; {when or 'it has never been heard'}",
        STARTS.get(subject.run_on, STARTS[None]).format(subject.name),
    )


def address(seen: Evidence) -> Verdict:
    subject, node = seen.subject, seen.subject.node or {}
    ips, port, routed = ips_of(node), port_of(node), subject.distro != "kubernetes"
    if not ips and subject.kind == "vk" and routed:
        return Verdict(OK, "the node has no IP, so supervisors route by its name")
    if not ips or not port:
        remedy = "Check that its virtual kubelet is running."
        return Verdict(BROKEN, "the Node gives no IP address and kubelet port", remedy)
    # A supervisor gives each IP to one node, whatever the ports.
    rivals = [
        f"the node {other['metadata']['name']}"
        for other in seen.survey.nodes
        if other["metadata"]["name"] != subject.name
        and ips[0] in ips_of(other)
        and (routed or port_of(other) == port)
    ]
    if rivals := rivals + [f"the pod {pod}" for pod in seen.squatters]:
        command = "`vk peer` (in the chart: nodeIp)" if subject.run_on else "`vk run`"
        flag = f"the --node-ip of {command}"
        return Verdict(
            BROKEN,
            f"{ips[0]} is also the address of {' and '.join(rivals)}, "
            "so requests for one go to the other",
            "Delete the other if it is a leftover. Otherwise give each its own address"
            + (f": change or leave out {flag}." if subject.kind == "vk" else "."),
        )
    return Verdict(OK, f"{ips[0]}, port {port}, is this node's alone")


def tunnel(seen: Evidence) -> Verdict:
    survey, subject = seen.survey, seen.subject
    reached, lacking = seen.through(*REACHED), seen.through(Outcome.NO_SESSION)
    if subject.distro == "kubernetes" or seen.through(Outcome.NO_ROUTE):
        return Verdict(OK, "none is used: the API server dials this node itself")
    if absence := survey.absence(subject):
        if reached and not lacking:
            return Verdict(OK, "vk holds none, and requests arrive without one")
        return _unserved(seen, absence)
    if subject.kind == "liqo" and not subject.report["certificates"]["client"] and not reached:
        cause = subject.report.get("certificateError") or "the hook is waiting for a certificate"
        return Verdict(BROKEN, cause, "See `kubectl get csr -l vk/hook=liqo`.")
    states = survey.tunnels(subject)
    # What a request has shown counts for more than the report.
    working = {survey.supervisor(subject, url) for url in reached}
    missing = [each for each in states if not each.connected and each.server not in working]
    if missing and not (survey.servers and reached.keys() >= set(survey.servers)):
        causes = "; ".join(f"{each.server} ({each.error})" for each in missing)
        return Verdict(
            BROKEN,
            f"no tunnel to {len(missing)} of {len(states)} servers, so logs and exec through "
            f"them fail with a 502: {causes}",
            _tunnel_remedy(missing[0].error or "", next((s.via for s in states if s.via), None)),
        )
    few = shortfall(survey, subject)
    if lacking or few:
        refusing = f"{', '.join(map(_bare, lacking))} answered 502, having no session"
        return Verdict(
            BROKEN,
            "; ".join(filter(None, (refusing if lacking else None, few))),
            "Each server needs a tunnel of its own: leave --supervisor out, or give it once for "
            "each server. A load balancer's address reaches only one.",
        )
    return Verdict(OK, f"{len(states) - len(missing)} of {len(states)} servers")


def _unserved(seen: Evidence, absence: str) -> Verdict:
    if seen.subject.refusal:
        return Verdict(BROKEN, absence, "If it is a virtual kubelet, correct what it reports.")
    if seen.process:
        return Verdict(
            BROKEN, f"{WHY_502}. Of the hook, {seen.process.detail}", seen.process.remedy
        )
    running = any(hook.live for hook in seen.survey.hooks)
    return Verdict(
        BROKEN,
        f"{WHY_502}. vk's hook opens one for it, but {absence}",
        "Run `vk liqo install` with a --selector that matches it."
        if running
        else "Run `vk liqo install`. It changes nothing in Liqo.",
    )


def _tunnel_remedy(error: str, shared: str | None) -> str:
    if "answered 401" in error or "answered 403" in error:
        return "That server rejects the node's certificate. Check its clock and its client CA."
    if "not trusted" in error:
        return "Add that address to the server's tls-san, or give --supervisor-tls-name."
    if "answered" in error:
        return "Check that this is a supervisor's address, and that --distro is right."
    return (f"The shared address {shared} leads to one server only. " if shared else "") + (
        "Check that each server is up, and open that TCP port to vk in every firewall between. "
        "If vk reaches the servers at other addresses, give --supervisor once for each."
    )


def kubelet(seen: Evidence) -> Verdict:
    subject = seen.subject
    if not seen.answers:
        return Verdict(UNTRIED, "a node with no IP can be asked only about a pod", NO_POD)
    unasked = seen.through(Outcome.NOT_ASKED)
    for url, answer in seen.answers.items():
        if answer.outcome in (*REACHED, Outcome.NOT_ASKED):
            continue
        if answer.outcome is Outcome.SILENT and _provider_error(subject):
            return Verdict(UNTRIED, "the request may be waiting for the provider")
        remedy = probe.remedy(answer.outcome, subject.name, subject.run_on)
        if answer.outcome is Outcome.SILENT and subject.live and subject.kind == "liqo":
            remedy = (
                "The hook must reach the Node's address, which is a pod's. Check that the virtual "
                "kubelet runs, that no NetworkPolicy stops the hook, and that the hook is in "
                "the cluster."
            )
        elif answer.outcome is Outcome.NO_ROUTE and subject.kind == "liqo":
            remedy = "Check that the virtual kubelet runs, and that the servers can reach pods."
        return Verdict(BROKEN, f"a request through {_bare(url)} failed: {answer.text}", remedy)
    reached = ", ".join(map(_bare, seen.through(*REACHED)))
    causes = "; ".join(f"{_bare(url)} ({each.text})" for url, each in unasked.items())
    if not reached:
        return Verdict(UNTRIED, f"could not ask {causes}", REMEDIES[Outcome.NOT_ASKED])
    return Verdict(OK, f"answered through {reached}" + (f"; not tried: {causes}" * bool(causes)))


def provider(seen: Evidence) -> Verdict:
    subject, error = seen.subject, _provider_error(seen.subject)
    request, answer = seen.logs or (Request(""), Answer(Outcome.NOT_ASKED))
    pod, harmless = request.pod, [Outcome.ANSWERED, Outcome.NOT_ASKED]
    if subject.kind == "liqo" and not request.running:
        harmless.append(Outcome.NO_LOGS)  # Liqo answers 500 for any pod that it does not run.
    if not error and answer.outcome not in harmless:
        error = f"the logs of {pod} cannot be had: {answer.text}"
    if error and subject.kind == "liqo":
        return Verdict(BROKEN, error, "The rest of the path is Liqo's: see `liqoctl info`.")
    if error and ("provider answered 401" in error or "provider answered 403" in error):
        return Verdict(
            BROKEN,
            error,
            "The provider has withdrawn vk's credentials or rights. "
            + (
                f"Repeat your `vk peer {subject.name}` or `helm upgrade` as its admin."
                if subject.run_on
                else "Give `vk run` a --remote-kubeconfig that has them."
            ),
        )
    if error:
        remedy = "Check that the provider and its nodes are up, and that vk can reach it."
        return Verdict(BROKEN, error, remedy)
    if answer.outcome is Outcome.ANSWERED and not answer.text:
        return Verdict(OK, f"it sent the logs of {pod}")
    why = f"{pod} gave no logs: {answer.text}" if pod else "there is no pod to ask for logs"
    known = "it answers vk, but " if subject.kind == "vk" else ""
    return Verdict(UNTRIED, known + why, NO_POD)


def _provider_error(subject: Subject) -> str | None:
    return subject.report.get("provider", {}).get("error") or None


def _bare(url: str) -> str:
    return url.removeprefix("https://")
