"""What `vk status` shows. Scripts read these fields, so none may change. Pure functions."""

import dataclasses
from collections import Counter

from vk.copies.marks import OFFLOADED
from vk.diagnose import scheduling
from vk.diagnose.findings import Finding, add_flags
from vk.diagnose.survey import Subject, Survey
from vk.kube.resources import Json
from vk.kube.status import condition, deleting, finished

NAMED_CACHES = 3


def describe(survey: Survey) -> Json:
    return {"peerings": [_describe(survey, subject) for subject in survey.subjects]}


def _describe(survey: Survey, subject: Subject) -> Json:
    report = subject.report
    current = report if subject.live else {}
    phases = [pod["status"].get("phase") for pod in subject.workloads]
    certificates = report.get("certificates", {})
    return {
        "name": subject.name,
        "kind": subject.kind,
        "ready": subject.condition().get("status") == "True",
        "tunnels": [dataclasses.asdict(each) for each in survey.tunnels(subject)],
        "providerReachable": current.get("provider", {}).get("reachable"),
        "providerVersion": report.get("provider", {}).get("version"),
        "pods": {"running": phases.count("Running"), "total": len(phases)},
        "held": dict(sorted(Counter(filter(None, map(held_for, subject.workloads))).items())),
        "certificates": {kind: certificates.get(kind) for kind in ("client", "serving")},
        "problems": [*_path_problems(survey, subject), *map(str, pod_problems(subject))],
    }


def held_for(pod: Json) -> str | None:
    """The reason why vk or the provider keeps the pod from starting."""
    if finished(pod) or deleting(pod):
        return None
    if (offloaded := condition(pod, OFFLOADED)).get("status") == "False":
        return str(offloaded.get("reason") or "Unknown")
    return "Unschedulable" if pod["status"].get("reason") == "Unschedulable" else None


def pod_problems(subject: Subject) -> list[Finding]:
    """What keeps a peering from running pods, though its logs may work."""
    if subject.kind != "vk" or subject.node is None:
        return []
    found = scheduling.obstacles(subject.node, subject.runtime_class)
    if subject.live and (stale := subject.report.get("stale")):
        found.append(_stale(stale))
    return found


def warnings(subject: Subject) -> list[Finding]:
    """What a peering can run pods in spite of."""
    if not subject.live or subject.report.get("capacity", {}).get("counted") is not False:
        return []
    offer = add_flags(subject.name, subject.run_on, "--cpu 8 --memory 32Gi --pods 110", "capacity")
    return [
        Finding(
            "capacity",
            "vk has not listed the provider's nodes and pods, so the room it offers is a guess",
            "If this lasts, vk's log says why. Let it list and watch both across the provider, "
            f"or state the room yourself. {offer}.",
        )
    ]


def _stale(caches: list[str]) -> Finding:
    more = " and others" * (len(caches) > NAMED_CACHES)
    return Finding(
        "cache",
        f"vk's cache of {', '.join(caches[:NAMED_CACHES])}{more} is stale, so it misses changes",
        "vk keeps listing them again. If this lasts, its log says why: check its rights, and "
        "that the API server is well.",
    )


def shortfall(survey: Survey, subject: Subject) -> str | None:
    """With --supervisor, every tunnel can be up and still be too few."""
    held = len(survey.tunnels(subject))
    if 0 < held < len(survey.servers):
        return f"it knows {held} of the consumer's {len(survey.servers)} servers"
    return None


def _path_problems(survey: Survey, subject: Subject) -> list[str]:
    if absence := survey.absence(subject):
        return [absence]
    report, ready = subject.report, subject.condition()
    found = [
        report.get("provider", {}).get("error"),
        ready.get("message") if ready.get("status") != "True" else None,
        report.get("certificateError"),
        report.get("kubeletError"),
        shortfall(survey, subject),
    ]
    if missing := [each.server for each in survey.tunnels(subject) if not each.connected]:
        found.append(f"no tunnel to {', '.join(missing)}")
    return list(dict.fromkeys(filter(None, found)))
