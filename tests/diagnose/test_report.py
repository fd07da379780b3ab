"""Reports and log lines: today's, damaged ones, and reports that the first release stored."""

import io
import json
import logging
import ssl

import msgspec
import pytest

import tunnel
from vk import logs
from vk.diagnose import not_running
from vk.errors import Reason
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.peering.report import (
    CapacityState,
    Certificates,
    DaemonReport,
    HookReport,
    ProviderState,
    TunnelState,
    read_report,
)
from vk.supervisors.reconnect import describe_failure

# These are worded as by commit 17e3fe6. Do not update them when today's messages change.
RELEASED_DAEMON = """{"version":"0.1.0","replica":"vk-edge-1_0a1b2c3d4e","distro":"k3s",
"namespaces":{"default":"edge-default"},"servers":5,"tunnels":[
{"server":"a:6443","connected":true,"error":null,"via":"lb:6443"},
{"server":"b:6443","connected":false,"error":"no answer in time","via":null},
{"server":"c:6443","connected":false,"error":"the supervisor answered 401: no","via":null},
{"server":"d:6443","connected":false,"error":"the supervisor answered 404: no","via":null},
{"server":"e:6443","connected":false,
 "error":"its certificate is not trusted (self-signed certificate)","via":null}],
"provider":{"reachable":false,
 "error":"cannot reach the provider at https://10.0.0.2:6443: connection refused"},
"certificates":{"client":"2027-01-24T10:02:11Z","serving":null}}"""
RELEASED_HOOK = """{"version":"0.1.0","distro":"rke2","nodes":{"peer":{"tunnels":[
{"server":"a:9345","connected":true,"error":null,"via":null}],
"certificates":{"client":"2027-01-24T10:02:11Z"},"certificateError":null,"kubeletError":null}},
"refused":{"real":"it gives no IP address and kubelet port yet"}}"""
NO_PROVIDER = "cannot reach the provider at https://10.0.0.2:6443: connection refused"


def annotated(text):
    return {"metadata": {"annotations": {"vk/report": text}}}


def untrusted():
    error = ssl.SSLCertVerificationError()
    error.verify_message = "self-signed certificate"
    return error


def includes(new, old):
    if isinstance(old, dict):
        return all(key in new and includes(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(includes(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize(
    ("kind", "text"), [(DaemonReport, RELEASED_DAEMON), (HookReport, RELEASED_HOOK)]
)
def test_every_field_of_a_released_report_is_still_read_and_written(kind, text):
    assert includes(msgspec.to_builtins(read_report(kind, annotated(text))), json.loads(text))


def test_a_report_is_read_as_it_was_written():
    report = DaemonReport(
        tunnels=[TunnelState("a:6443", False, "no", reason=Reason.UNTRUSTED)],
        provider=ProviderState(False, NO_PROVIDER, reason=Reason.DENIED),
        stale=["the consumer's pods"],
        capacity=CapacityState(False, ["cpu"]),
    )
    assert read_report(DaemonReport, annotated(json.dumps(msgspec.to_builtins(report)))) == report


def test_a_reason_that_a_later_vk_adds_hides_no_error():
    text = json.dumps({"provider": {"error": "no", "reason": "FromALaterVersion"}})
    wanted = ProviderState(error="no", reason=Reason.OTHER)
    assert read_report(DaemonReport, annotated(text)).provider == wanted


@pytest.mark.parametrize("kind", [DaemonReport, HookReport])
@pytest.mark.parametrize("text", ["", "{", "null", "[]", "7", pytest.param("[" * 9999, id="deep")])
def test_an_unreadable_report_is_an_empty_one(kind, text):
    assert read_report(kind, annotated(text)) == kind()


@pytest.mark.parametrize(
    "damage",
    [
        {"replica": 7},
        {"provider": None},
        {"provider": {"error": ["no"], "reason": "FromALaterVersion"}},
        {"tunnels": [{"connected": True}]},
        {"tunnels": "none"},
        {"certificates": {"client": "soon"}},
        {"certificates": {"client": "2027-01-24"}},
        {"conditions": 0},
        {"fromALaterVersion": {}},
        {"\ud800": 1},
        {"provider": {"reason": "\ud800", "error": 1}},
        {"running": None},
    ],
    ids=ascii,
)
def test_a_damaged_field_takes_its_default_and_the_others_are_kept(damage):
    text = json.dumps({"namespaces": {"a": "b"}, **damage})
    report = read_report(DaemonReport, annotated(text))
    assert report == DaemonReport(namespaces={"a": "b"})
    assert report.certificates == Certificates()


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ConnectionRefusedError(), Reason.UNREACHABLE),
        (untrusted(), Reason.UNTRUSTED),
        (tunnel.HandshakeError(403, ""), Reason.DENIED),
        (tunnel.HandshakeError(404, ""), Reason.BAD_RESPONSE),
        (KubeError("the credential plugin failed"), Reason.OTHER),
    ],
)
def test_a_tunnels_failure_has_a_reason(error, reason):
    assert describe_failure(error)[1] is reason


@pytest.fixture(params=["text", "json"])
def style(request):
    return request.param


@pytest.fixture
def faults(style, monkeypatch):
    """A FaultLog and its output, formatted as by vk. pytest keeps its own handlers."""
    logger = logging.Logger("vk.test", logging.INFO)
    monkeypatch.setattr(logging, "basicConfig", lambda handlers, **_: logger.addHandler(*handlers))
    monkeypatch.setattr(logging, "getLogger", logging.Logger)
    logs.configure(style)
    monkeypatch.undo()
    logger.handlers[0].stream = lines = io.StringIO()
    return logs.FaultLog(logger), lines


@pytest.mark.parametrize(
    "error",
    [
        Unreachable("consumer", "https://[fd00::1]:443", TimeoutError()),
        Unreachable("provider", "https://p", untrusted()),
        ApiError("provider", 403, b""),
    ],
)
def test_a_logged_error_is_found_whatever_its_words_until_it_ends(faults, error):
    log, lines = faults
    log.report("any\nwords", error.code)
    assert [each.code for each in logs.unresolved_errors(lines.getvalue())] == [error.code]
    log.clear("other words")
    assert logs.unresolved_errors(lines.getvalue()) == []


def test_a_pod_that_cannot_reach_the_kubernetes_service_is_recognised(faults):
    log, lines = faults
    log.report("any words", Unreachable("consumer", "https://10.43.0.1:443", TimeoutError()).code)
    pod = {"metadata": {"namespace": "vk", "name": "a"}, "spec": {}, "status": {}}
    assert "kube-proxy" in not_running.explain_log(pod, lines.getvalue(), "10.43.0.1:443").remedy
    assert "logs a" in not_running.explain_log(pod, lines.getvalue(), "10.96.0.1:443").remedy


def test_lines_that_vk_did_not_write_are_skipped():
    assert logs.unresolved_errors('Traceback:\n\n7\n[]\n{"message": 1, "reason": []}\n{"cut') == []
