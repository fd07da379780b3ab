"""Follows the path of a logs request. Every request that it makes is a GET."""

import asyncio
import contextlib
import dataclasses
from pathlib import Path

from vk.diagnose import absence, hops, neighbours, probe, status
from vk.diagnose import survey as surveys
from vk.diagnose.findings import Finding
from vk.diagnose.probe import Answer, Outcome, Request
from vk.diagnose.survey import Subject, Survey
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import NODES, PODS, SERVICES, Json, Resource
from vk.layout import full_name, report_on
from vk.liqo.nodes import ips_of
from vk.names import HOOK_SELECTOR, PEERING_LABEL


async def examine(api: Api, name: str | None = None, state_dir: Path | None = None) -> Json:
    """What `vk doctor` shows. Scripts read these fields, so none may change. Raises VkError."""
    survey = await surveys.take(api, name)
    found = await asyncio.gather(*(_examine(api, survey, s, state_dir) for s in survey.subjects))
    return {"peerings": found}


async def _examine(api: Api, survey: Survey, subject: Subject, state_dir: Path | None) -> Json:
    verdicts = list(hops.judge(await _gather(api, survey, subject, state_dir)))
    broken = verdicts[-1]["name"] if verdicts[-1]["result"] == hops.BROKEN else None
    warnings = [*status.warnings(subject), *await _harm_to_neighbours(api, survey, subject)]
    return {
        "name": subject.name,
        "kind": subject.kind,
        "brokenHop": broken,
        "hops": verdicts,
        "problems": [vars(each) for each in status.pod_problems(subject)],
        "warnings": [vars(each) for each in warnings],
    }


async def _harm_to_neighbours(api: Api, survey: Survey, subject: Subject) -> list[Finding]:
    if subject.kind != "vk" or subject.node is None:
        return []
    plans = await _list_if_possible(api, neighbours.PLANS)
    found = neighbours.upgrade_plans(subject.node, plans, subject.run_on)
    if zones := neighbours.zones_without_hints(subject.node, survey.nodes):
        services = await _list_if_possible(api, SERVICES)
        found += neighbours.topology(subject.name, zones, services, subject.run_on)
    return found


async def _list_if_possible(api: Api, resource: Resource) -> list[Json]:
    """Empty if the cluster has no such kind, or these credentials may not list it."""
    with contextlib.suppress(KubeError):
        return await api.items(resource.at())
    return []


async def _gather(
    api: Api, survey: Survey, subject: Subject, state_dir: Path | None
) -> hops.Evidence:
    name, own = subject.name, subject.kind == "vk"
    answers: dict[str, Answer] = {}
    logs = None
    if subject.node and (subject.live or not own):
        for_logs = probe.logs_request(subject.workloads)
        for_kubelet = (
            probe.own_request(subject.node, subject.pods)
            if own
            else probe.health_request(subject.node) or for_logs
        )
        answers, logs = await asyncio.gather(
            _ask_each(api, survey.servers, for_kubelet), _ask_for_logs(api, for_logs)
        )
    # A process that has just died still has a fresh Lease, so watch for the next renewal.
    failed = any(
        each.outcome in (Outcome.NO_SESSION, Outcome.NO_ROUTE) for each in answers.values()
    )
    if failed and subject.live and not await surveys.beats(api, subject.lease, strict=True):
        subject = dataclasses.replace(subject, live=False)
        hooks = [hook for hook in survey.hooks if hook.lease is not subject.lease]
        survey = dataclasses.replace(survey, hooks=hooks)
    if own and any(
        each.outcome is Outcome.SILENT for each in [*answers.values(), *(logs or ())[1:]]
    ):
        # While we waited, vk may have noticed that the provider is the silent one.
        report = report_on(await api.find(NODES.named(name)))
        subject = dataclasses.replace(subject, report=report or subject.report)
    keys = process = None
    if own and not subject.live:
        keys = await absence.of_keys(api, name, state_dir)
        process = await absence.of_pods(api, absence.selector_of(name), name)
    elif not own and not any(hook.live for hook in survey.hooks):
        process = await absence.of_pods(api, HOOK_SELECTOR, name)
    squatters = await _squatters(api, subject) if own else []
    return hops.Evidence(survey, subject, keys, process, squatters, answers, logs)


async def _ask_each(api: Api, servers: list[str], request: Request | None) -> dict[str, Answer]:
    """Through the kubeconfig's address, and through each server's own: they share no sessions."""

    async def ask(url: str, request: Request) -> Answer:
        if url == api.server:
            return await probe.ask(api, request)
        if api.access.insecure:  # The credentials could go to whoever has that address here.
            return Answer(Outcome.NOT_ASKED, "the kubeconfig verifies no server")
        async with Api(dataclasses.replace(api.access, server=url)) as direct:
            return await probe.ask(direct, request)

    if request is None:
        return {}
    urls = list(dict.fromkeys([api.server, *(servers if len(servers) > 1 else [])]))
    return dict(zip(urls, await asyncio.gather(*(ask(url, request) for url in urls)), strict=True))


async def _ask_for_logs(api: Api, request: Request | None) -> tuple[Request, Answer] | None:
    return (request, await probe.ask(api, request)) if request else None


async def _squatters(api: Api, subject: Subject) -> list[str]:
    if not (ips := ips_of(subject.node or {})):
        return []
    query = {
        "fieldSelector": f"status.podIP={ips[0]},status.phase=Running",
        "labelSelector": f"{PEERING_LABEL}!={subject.name}",
    }
    return [
        full_name(pod)
        for pod in await api.items(PODS.at(), query)
        if not pod["spec"].get("hostNetwork")
    ]
