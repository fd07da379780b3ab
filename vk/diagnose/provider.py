"""The doctor's checks in the provider, for a user who has its kubeconfig too."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import UNSET

from vk.diagnose import conditions, installation, not_running
from vk.diagnose.findings import Finding, Hop, Result, Verdict
from vk.diagnose.installation import Installation
from vk.diagnose.snapshot import VirtualNode
from vk.errors import VkError, listed
from vk.kube import cluster, parallel, permissions
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import NAMESPACES, PODS, SERVICE_ACCOUNTS, Json
from vk.kube.status import condition, deleting, finished
from vk.peering import remedies, rights
from vk.peering.conditions import Condition
from vk.peering.layout import annotations_of, full_name, provider_release_namespace
from vk.peering.names import PROVIDER_ANNOTATION, Peering
from vk.peering.report import DaemonReport

OK, BROKEN = Result.OK, Result.BROKEN


@dataclass
class Examined:
    hops: list[Hop] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


async def examine(
    api: Api, virtual: VirtualNode, report: DaemonReport, consumer_id: str
) -> Examined:
    """Check a peering in the provider: its conditions, and its hops up to the first failure.

    A failed request makes its hop untried.
    """
    peering = Peering(
        virtual.name,
        consumer_id,
        report.namespaces,
        report.volumes is not UNSET,
        virtual.guest,
        installed=virtual.installed,
        known_as=(virtual.remote.name, virtual.remote.id) if virtual.remote else None,
    )
    found, there = Examined(), None
    if namespace := await _release_namespace(api, peering, virtual):
        there = await installation.read(api, peering.remote_name, namespace, each_object=True)
        found.conditions = [] if virtual.is_older else await conditions.of_agent(api, there)
    checks = _Checks(api, peering, virtual, there)
    steps = {"namespaces": checks.namespaces}
    if peering.installed:  # A `vk run` has its user's rights, and no pods.
        steps |= {"rights": checks.rights, "replicas": checks.replicas}
    for name, step in steps.items():
        try:
            verdict = await step()
        except KubeError as error:
            remedy = "Give a kubeconfig of the provider's admin."
            verdict = Verdict(Result.UNTRIED, str(error), remedy)
        found.hops.append(Hop(name, verdict.result, verdict.detail, verdict.remedy))
        if verdict.result is not OK:
            return found
    pods = await api.items(PODS.at(), {"labelSelector": peering.selector})
    found.warnings = waiting_copies([p for p in pods if not finished(p) and not deleting(p)])
    return found


async def _release_namespace(api: Api, peering: Peering, virtual: VirtualNode) -> str | None:
    """Return the namespace in which the provider has, or should have, the peering's release."""
    if not (home := virtual.installation):
        return None
    if virtual.remote and virtual.remote.namespace:
        return virtual.remote.namespace
    by_id = await installation.find_in_provider(api, peering.remote_name)
    for each in (home.values.get("consumerId"), peering.remote_id):
        if each in by_id:
            return by_id[each]
    # With Helm alone, both releases usually have the same namespace.
    if home.namespace in by_id.values():
        return home.namespace
    return provider_release_namespace(peering.remote_name, peering.remote_id)


async def peerings_with(api: Api, nodes: Sequence[VirtualNode]) -> set[str]:
    """Return the names of the nodes whose provider is the cluster at `api`.

    Raises VkError if there are none.
    """
    await cluster.reach(api)
    uid = await cluster.cluster_id(api)
    names = {
        each.name
        for each in nodes
        if isinstance(each.report, DaemonReport)
        and annotations_of(each.node).get(PROVIDER_ANNOTATION, uid) == uid
    }
    if not names:
        raise VkError(
            f"the cluster at {api.server} is not the provider of "
            f"{listed(each.name for each in nodes) or 'any peering'}. "
            "Choose that with --remote-kubeconfig or --remote-context."
        )
    return names


def waiting_copies(pods: Sequence[Json]) -> list[Finding]:
    """Return a warning if the provider cannot schedule some of these pods."""
    stuck = [pod for pod in pods if condition(pod, "PodScheduled").get("reason") == "Unschedulable"]
    if not stuck:
        return []
    why = condition(stuck[0], "PodScheduled").get("message", "").rstrip(".")
    detail = f"no node of the provider takes {listed(map(full_name, stuck))}: {why}"
    return [Finding("scheduling", detail, "Make room there, or ask for less.")]


class _Checks:
    """The doctor's hops in the provider. Each method gives the verdict on one."""

    def __init__(
        self, api: Api, peering: Peering, virtual: VirtualNode, there: Installation | None
    ) -> None:
        self._api = api
        self._peering = peering
        self._virtual = virtual
        self._there = there  # None for a `vk run`.
        self._mapped = list(peering.namespaces.values())
        self._repair = (
            f"The agent mends that, if it runs and its terms allow it. Otherwise: {there.restore}"
            if there
            else f"{remedies.repair(peering.name, installed=False)}."
        )

    async def namespaces(self) -> Verdict:
        """Check that each mapped namespace exists in the provider and is not being deleted."""
        found = await parallel.each(self._api.find, map(NAMESPACES.named, self._mapped))
        pairs = zip(self._mapped, found, strict=True)
        if gone := [name for name, each in pairs if not each or deleting(each)]:
            detail = f"the provider's namespace {listed(gone)} is gone, or is being deleted"
            return Verdict(BROKEN, detail, self._repair)
        return Verdict(OK, f"the provider has {listed(self._mapped) or 'none to check'}")

    async def rights(self) -> Verdict:
        """Check that vk's ServiceAccount exists, and has its rights in each mapped namespace."""
        assert self._there
        home, account = self._there.namespace, f"vk-{self._there.name}"
        if not await self._api.metadata(SERVICE_ACCOUNTS.at(home, account)):
            return Verdict(BROKEN, f"vk's ServiceAccount {account} is gone", self._there.restore)
        user = f"system:serviceaccount:{home}:{account}"
        groups = ["mapped", "volumes"] if self._peering.volumes else ["mapped"]
        needed = permissions.rights_in(rights.provider_rules(*groups))
        for namespace in self._mapped:
            if missing := await permissions.lacking(self._api, needed, namespace, user=user):
                detail = f"vk may not {listed(map(str, missing))} in {namespace}"
                return Verdict(BROKEN, detail, self._repair)
        return Verdict(OK, f"{user} has all that vk needs")

    async def replicas(self) -> Verdict:
        """Check that the agent and, with --network, the gateways have a ready pod."""
        assert self._there
        wanted = {"agent": not self._virtual.is_older, "gateway": bool(self._virtual.gateways)}
        ready = 0
        for component in (name for name, is_wanted in wanted.items() if is_wanted):
            if not (pods := self._there.pods_of(component)):
                return Verdict(BROKEN, f"the provider has no {component} pod", self._there.restore)
            if not (count := sum(condition(p, "Ready").get("status") == "True" for p in pods)):
                return await not_running.explain_pods(self._api, pods)
            ready += count
        return Verdict(OK, f"{ready} ready" if ready else "the provider runs none of vk's")
