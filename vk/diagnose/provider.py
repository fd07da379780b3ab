"""The doctor's checks in the provider, for a user who has its kubeconfig too."""

from collections.abc import Sequence

from msgspec import UNSET

from vk.daemon import grants
from vk.diagnose import not_running
from vk.diagnose.findings import Finding, Hop, Result, Verdict
from vk.diagnose.snapshot import VirtualNode
from vk.errors import VkError, listed
from vk.kube import cluster, parallel, permissions
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import NAMESPACES, PODS, SECRETS, SERVICE_ACCOUNTS, Json
from vk.kube.status import condition, deleting, finished
from vk.peering import remedies
from vk.peering.layout import PeeringSide, annotations_of, full_name
from vk.peering.names import PROVIDER_ANNOTATION, Peering
from vk.peering.report import DaemonReport

OK, BROKEN = Result.OK, Result.BROKEN


async def examine(
    api: Api, virtual: VirtualNode, report: DaemonReport, consumer_id: str
) -> tuple[list[Hop], list[Finding]]:
    """Check a peering in the provider, up to the first failure. Return the hops and warnings.

    A failed request makes its hop untried. Only the final listing of pods raises VkError.
    """
    peering = Peering(
        virtual.name,
        consumer_id,
        report.namespaces,
        report.volumes is not UNSET,
        virtual.guest,
        installed=virtual.run_on is not None,
    )
    checks = _Checks(PeeringSide(api, peering.remote_name, peering.remote_id), peering, virtual)
    steps = {"namespaces": checks.namespaces}
    if peering.installed:  # A `vk run` has its user's rights, and no pods.
        steps |= {"rights": checks.rights, "replicas": checks.replicas}
    hops = []
    for name, step in steps.items():
        try:
            verdict = await step()
        except KubeError as error:
            verdict = Verdict(
                Result.UNTRIED, str(error), "Give a kubeconfig of the provider's admin."
            )
        hops.append(Hop(name, verdict.result, verdict.detail, verdict.remedy))
        if verdict.result is not OK:
            return hops, []
    return hops, waiting_copies(await checks.pods(peering.selector))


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
    def __init__(self, side: PeeringSide, peering: Peering, virtual: VirtualNode) -> None:
        self._side = side
        self._peering = peering
        self._virtual = virtual
        self._mapped = list(peering.namespaces.values())
        self._repair = (
            f"As the provider's admin, repeat the `vk invite` of {peering.guest}."
            if peering.guest
            else f"{remedies.repair(peering.name, installed=peering.installed)}."
        )

    async def pods(self, selector: str) -> list[Json]:
        found = await self._side.items(PODS, selector)
        return [pod for pod in found if not finished(pod) and not deleting(pod)]

    async def namespaces(self) -> Verdict:
        found = await parallel.each(self._side.api.find, map(NAMESPACES.named, self._mapped))
        pairs = zip(self._mapped, found, strict=True)
        if gone := [name for name, each in pairs if not each or deleting(each)]:
            detail = f"the provider's namespace {listed(gone)} is gone, or is being deleted"
            return Verdict(BROKEN, detail, self._repair)
        return Verdict(OK, f"the provider has {listed(self._mapped) or 'none to check'}")

    async def rights(self) -> Verdict:
        side, peering = self._side, self._peering
        accounts = await side.items(SERVICE_ACCOUNTS, side.selector)
        account = next((a for a in accounts if a["metadata"]["name"] == side.deployment), None)
        if not account:
            return Verdict(BROKEN, f"vk's ServiceAccount {side.deployment} is gone", self._repair)
        home = account["metadata"]["namespace"]
        token = SECRETS.at(home, side.token_secret)
        if self._virtual.run_on == "consumer" and not await side.api.metadata(token):
            return Verdict(BROKEN, f"vk's token {home}/{side.token_secret} is gone", self._repair)
        user = f"system:serviceaccount:{home}:{side.deployment}"
        across, mapped = grants.provider_rules(guest=bool(peering.guest), volumes=peering.volumes)
        for namespace, rules in ((None, across), *((each, mapped) for each in self._mapped)):
            rights = permissions.rights_in(rules)
            if missing := await permissions.lacking(side.api, rights, namespace, user=user):
                where = f"in {namespace}" if namespace else "across the provider"
                detail = f"vk may not {listed(map(str, missing))} {where}"
                return Verdict(BROKEN, detail, self._repair)
        return Verdict(OK, f"{user} has all that vk needs")

    async def replicas(self) -> Verdict:
        """Check that vk's own pods in the provider are ready: its replicas, and the gateways."""
        virtual, ready = self._virtual, []
        wanted = {"node": virtual.run_on == "provider", "gateway": bool(virtual.gateways)}
        for component in (name for name, is_wanted in wanted.items() if is_wanted):
            selector = f"{self._side.selector},app.kubernetes.io/component={component}"
            pods = [
                p
                for p in await self.pods(selector)
                if full_name(p).split("/")[0] not in self._mapped
            ]
            if not pods:
                return Verdict(BROKEN, f"the provider has no {component} pod of vk's", self._repair)
            working = [pod for pod in pods if condition(pod, "Ready").get("status") == "True"]
            if not working or (component == "node" and not virtual.live):
                found = await not_running.check_pods(self._side.api, selector, virtual.name)
                if found:
                    return found
            ready += working
        return Verdict(OK, f"{len(ready)} ready" if ready else "the provider runs none of vk's")
