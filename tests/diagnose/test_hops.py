"""Each verdict of each hop that `vk doctor` checks."""

import dataclasses
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from vk.diagnose import hops, not_running
from vk.diagnose.findings import Result, Verdict
from vk.diagnose.installation import Installation
from vk.diagnose.probe import Outcome, ProbeResult, Request
from vk.diagnose.snapshot import Hook, Snapshot, VirtualNode
from vk.errors import Reason
from vk.kube.errors import ApiError, Unreachable
from vk.peering.report import (
    Certificates,
    DaemonReport,
    HookReport,
    ProviderState,
    RelayReport,
    TunnelState,
)

NOW = datetime(2030, 1, 2, tzinfo=UTC)
PAST, SOON, LATER = "2030-01-01T00:00:00Z", "2030-01-03T00:00:00Z", "2030-01-04T00:00:00Z"
A, B = "https://a:6443", "https://b:6443"
UP = [TunnelState("a:6443", True), TunnelState("b:6443", True)]
LEASE = {"spec": {"holderIdentity": "host_1", "renewTime": "2030-01-01T10:00:00.000000Z"}}
DAEMON = DaemonReport(version="1.0", tunnels=UP, certificates=Certificates(LATER, SOON))
RELAY = RelayReport(UP, Certificates(LATER))
HOOK = Hook(LEASE, True, HookReport())
CRASHED = Verdict(Result.BROKEN, "the pod crashed", "Read its log.")
BY_CHART = Installation("consumer", "edge", "home")
NO_ANSWER = str(Unreachable("provider", "https://192.0.2.7:6443", TimeoutError()))
BLOCKED = replace(DAEMON, provider=ProviderState(False, NO_ANSWER, reason=Reason.UNREACHABLE))


def node(name="edge", ip="10.0.0.9", port=10250):
    addresses = [{"type": "InternalIP", "address": ip}] if ip else []
    status = {"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}
    return {"metadata": {"name": name}, "status": status}


def seen(report=DAEMON, *, through=(), others=(), hooks=(), found=None, **changes):
    """A healthy node of two k3s servers. `through` gives the outcomes of probes of A and B."""
    virtual = dataclasses.replace(
        VirtualNode("edge", node(), [], "k3s", LEASE, True, report), **changes
    )
    snapshot = Snapshot([A, B], [node(), *others], list(hooks), [virtual])
    probes = {url: ProbeResult(each, "why") for url, each in zip((A, B), through, strict=False)}
    return hops.Observations(snapshot, virtual, NOW, probes, **(found or {}))


def expiring(client, serving):
    return replace(DAEMON, certificates=Certificates(client, serving))


def b_down(reason, via=None):
    tunnels = [replace(UP[0], via=via), TunnelState("b:6443", False, "any words", reason=reason)]
    return replace(DAEMON, tunnels=tunnels)


def failing(reason):
    return replace(DAEMON, provider=ProviderState(False, "any words", reason=reason))


def logs(outcome, text=""):
    return {"logs": (Request("", pod="default/web", running=True), ProbeResult(outcome, text))}


def cases(*rows):
    """Each row has observations, the expected result, and words of the detail or the remedy."""
    ids = [words for _, _, words in rows]
    return pytest.mark.parametrize(("observed", "result", "words"), rows, ids=ids)


def check(verdict, result, words):
    assert verdict.result == result
    assert words in f"{verdict.detail} {verdict.remedy}"
    assert verdict.remedy or result != "broken"


@cases(
    (seen(), "ok", f"valid until {SOON}"),
    (seen(expiring(PAST, SOON)), "broken", "`vk enrol edge`"),
    (
        seen(expiring(PAST, SOON), installation=BY_CHART, live=False),
        "broken",
        "`vk enrol edge --state-secret home/vk-edge-keys`",
    ),
    (seen(expiring(SOON, PAST)), "broken", f"serving certificate expired at {PAST}"),
    (seen(expiring(SOON, None)), "broken", "no serving certificate"),
    (seen(live=False), "untried", "--state-dir"),
    (seen(expiring(PAST, PAST), found={"keys": Verdict(Result.OK, "new keys")}), "ok", "new keys"),
)
def test_the_certificate_hop(observed, result, words):
    check(hops.certificate(observed), result, words)


@cases(
    (seen(), "ok", "vk 1.0 runs as host_1"),
    (seen(live=False), "broken", "last heard at 2030-01-01T10:00:00Z Start `vk run edge`"),
    (seen(live=False, lease=None), "broken", "never been heard"),
    (seen(live=False, installation=BY_CHART), "broken", "It has no pod"),
    (seen(live=False, found={"pod": CRASHED}), "broken", "the pod crashed"),
)
def test_the_process_hop(observed, result, words):
    check(hops.process(observed), result, words)


@cases(
    (seen(others=[node("real", "10.0.0.1")]), "ok", "this node's alone"),
    (seen(node=node(ip=None)), "ok", "route by its name"),
    (seen(node=node(ip=None), distro="kubernetes"), "broken", "no IP address"),
    (seen(RELAY, node=node(port=0)), "broken", "kubelet port"),
    (seen(others=[node("old", port=1)]), "broken", "also the address of the node old"),
    (seen(others=[node("old", port=1)], distro="kubernetes"), "ok", "port 10250"),
    (seen(others=[node("old")], distro="kubernetes"), "broken", "--node-ip of `vk run`"),
    (seen(found={"pods_with_same_ip": ["default/web"]}), "broken", "the pod default/web"),
)
def test_the_address_hop(observed, result, words):
    check(hops.address(observed), result, words)


@cases(
    (seen(), "ok", "2 of 2 servers"),
    (seen(distro="kubernetes"), "ok", "none is used"),
    (seen(b_down(None), through=[Outcome.NO_ROUTE]), "ok", "dials this node itself"),
    (seen(b_down(Reason.UNREACHABLE)), "broken", "open that TCP port"),
    (seen(b_down(Reason.UNREACHABLE, via="lb:6443")), "broken", "lb:6443 leads to one server"),
    (seen(b_down(Reason.DENIED)), "broken", "rejects the node's certificate"),
    (seen(b_down(Reason.UNTRUSTED)), "broken", "tls-san"),
    (seen(b_down(Reason.BAD_RESPONSE)), "broken", "--distro"),
    (seen(b_down(Reason.UNREACHABLE), through=[Outcome.ANSWERED] * 2), "ok", "of 2 servers"),
    (seen(through=[Outcome.ANSWERED, Outcome.NO_SESSION]), "broken", "b:6443 answered 502"),
    (seen(replace(DAEMON, tunnels=UP[:1])), "broken", "knows 1 of the consumer's 2"),
    (seen(RELAY, live=False), "broken", "the hook is not running"),
    (seen(RELAY, live=False, hooks=[HOOK]), "broken", "--selector"),
    (seen(RELAY, live=False, refusal="it is real"), "broken", "leaves it alone: it is real"),
    (seen(RELAY, live=False, found={"pod": CRASHED}), "broken", "Of the hook, the pod crashed"),
    (seen(RELAY, live=False, through=[Outcome.ANSWERED]), "ok", "arrive without one"),
    (seen(RelayReport()), "broken", "waiting for a certificate"),
    (seen(RelayReport(certificate_error="it was denied")), "broken", "it was denied"),
)
def test_the_tunnel_hop(observed, result, words):
    check(hops.tunnel(observed), result, words)


@cases(
    (seen(through=[Outcome.ANSWERED, Outcome.NO_LOGS]), "ok", "through a:6443, b:6443"),
    (seen(through=[Outcome.ANSWERED, Outcome.NOT_ASKED]), "ok", "not tried: b:6443 (why)"),
    (seen(), "untried", "Start a pod"),
    (seen(through=[Outcome.NOT_ASKED]), "untried", "nodes/proxy"),
    (seen(failing(Reason.UNREACHABLE), through=[Outcome.SILENT]), "untried", "for the provider"),
    (seen(through=[Outcome.ANSWERED, Outcome.SILENT]), "broken", "through b:6443 failed: why"),
    (seen(through=[Outcome.UNTRUSTED]), "broken", "kubelet-serving"),
    (seen(through=[Outcome.REFUSED]), "broken", "system:kubelet-api-admin"),
    (seen(through=[Outcome.NO_ROUTE]), "broken", "--node-ip"),
    (seen(RELAY, through=[Outcome.SILENT]), "broken", "The hook must reach"),
    (seen(RELAY, through=[Outcome.NO_ROUTE]), "broken", "servers can reach pods"),
)
def test_the_kubelet_hop(observed, result, words):
    check(hops.kubelet(observed), result, words)


@cases(
    (seen(found=logs(Outcome.ANSWERED)), "ok", "sent the logs of default/web"),
    (seen(), "untried", "it answers vk, but there is no pod"),
    (seen(found=logs(Outcome.ANSWERED, "waiting")), "untried", "gave no logs: waiting"),
    (seen(failing(Reason.UNREACHABLE)), "broken", "that vk can reach it"),
    (seen(BLOCKED, installation=BY_CHART), "broken", "kube-hetzner"),
    (seen(BLOCKED, installation=BY_CHART), "broken", "--reuse-values --dial-from provider`"),
    (seen(failing(Reason.DENIED)), "broken", "--remote-kubeconfig"),
    (
        seen(failing(Reason.DENIED), installation=BY_CHART),
        "broken",
        "`vk peer edge --reuse-values`",
    ),
    (seen(found=logs(Outcome.NO_LOGS, "EOF")), "broken", "cannot be had: EOF Check"),
    # The kubelet API passes on the text of this error.
    (seen(found=logs(Outcome.NO_LOGS, str(ApiError("provider", 403, b"")))), "broken", "withdrawn"),
    (seen(RELAY, found=logs(Outcome.NO_LOGS)), "broken", "liqoctl info"),
)
def test_the_provider_hop(observed, result, words):
    check(hops.provider(observed), result, words)


def test_hops_are_checked_in_order_up_to_the_first_broken_one():
    def names(observed):
        return " ".join(hop.name for hop in hops.check(observed))

    assert names(seen()) == "certificate process address tunnel kubelet provider"
    assert names(seen(RELAY)) == "address tunnel kubelet provider"
    assert names(seen(live=False)) == "certificate process"


def pod(**status):
    return {"metadata": {"namespace": "vk", "name": "a"}, "spec": {}, "status": status}


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [("ImagePullBackOff", "--image"), ("CreateContainerConfigError", "describe pod a")],
)
def test_a_container_that_cannot_start_is_named(reason, remedy):
    waiting = pod(containerStatuses=[{"state": {"waiting": {"reason": reason}}}])
    check(not_running.cannot_start(waiting), "broken", remedy)


@pytest.mark.parametrize(
    ("server", "words"), [("10.43.0.1:443", "kube-proxy"), ("10.0.0.1:6443", "last logged")]
)
def test_kube_proxy_is_blamed_only_if_the_pod_cannot_reach_the_kubernetes_service(server, words):
    log = f"{PAST} WARNING any words [reason=Unreachable cluster=consumer server=https://{server}]"
    check(not_running.explain_log(pod(), log, "10.43.0.1:443"), "broken", words)
