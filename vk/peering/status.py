"""What `vk status` shows. Scripts read these fields, so none may change. Pure functions."""

import dataclasses

from vk.kube.resources import Json
from vk.peering.survey import Subject, Survey


def describe(survey: Survey) -> Json:
    return {"peerings": [_describe(survey, subject) for subject in survey.subjects]}


def _describe(survey: Survey, subject: Subject) -> Json:
    report = subject.report
    current = report if subject.live else {}
    phases = [pod["status"].get("phase") for pod in subject.pods]
    certificates = report.get("certificates", {})
    return {
        "name": subject.name,
        "kind": subject.kind,
        "ready": subject.condition().get("status") == "True",
        "tunnels": [dataclasses.asdict(each) for each in survey.tunnels(subject)],
        "providerReachable": current.get("provider", {}).get("reachable"),
        "pods": {"running": phases.count("Running"), "total": len(phases)},
        "certificates": {kind: certificates.get(kind) for kind in ("client", "serving")},
        "problems": _problems(survey, subject),
    }


def shortfall(survey: Survey, subject: Subject) -> str | None:
    """With --supervisor, every tunnel can be up and still be too few."""
    held = len(survey.tunnels(subject))
    if 0 < held < len(survey.servers):
        return f"it knows {held} of the consumer's {len(survey.servers)} servers"
    return None


def _problems(survey: Survey, subject: Subject) -> list[str]:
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
