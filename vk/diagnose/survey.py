"""What the consumer knows of its virtual nodes, for `vk status` and `vk doctor`. It only reads."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

from vk.copies.placeholders import is_placeholder
from vk.diagnose.probe import pods_on
from vk.errors import VkError, listed
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import ENDPOINT_SLICES, LEASES, NODES, RUNTIME_CLASSES, Json
from vk.kube.status import condition
from vk.layout import RUN_ON_ANNOTATION, annotations_of, labels_of, report_on
from vk.liqo.nodes import is_vks
from vk.names import HOOK_SELECTOR, LIQO_SELECTOR, PEERING_LABEL
from vk.node import lease as leases
from vk.supervisors import discovery
from vk.supervisors.tunnels import TunnelState, supervisor_url

BEAT = leases.RENEW_INTERVAL + 3.0  # A live holder renews within this.
MAX_SKEW = 300.0  # Clocks further apart than this already break new certificates.
LOOK_INTERVAL = 0.25


@dataclass(frozen=True)
class Hook:
    lease: Json
    live: bool
    report: Json


@dataclass(frozen=True)
class Subject:
    """One virtual node."""

    name: str
    kind: str  # "vk", or "liqo" for any node that is the hook's to serve.
    node: Json | None
    pods: list[Json]
    distro: str
    lease: Json | None  # Of the process that holds its tunnels.
    live: bool  # Whether that process renews it. If not, the report is only its last word.
    report: Json
    refusal: str | None = None  # Why the hook leaves it alone.
    runtime_class: Json | None = None

    @property
    def run_on(self) -> str | None:
        """The cluster that the chart runs vk in. None for `vk run`."""
        return annotations_of(self.runtime_class).get(RUN_ON_ANNOTATION)

    @property
    def workloads(self) -> list[Json]:
        """Its pods, without vk's placeholders."""
        return [pod for pod in self.pods if self.kind != "vk" or not is_placeholder(pod)]

    def condition(self, kind: str = "Ready") -> Json:
        return condition(self.node, kind)


@dataclass(frozen=True)
class Survey:
    servers: list[str]  # The URL of each API server.
    nodes: list[Json]
    hooks: list[Hook]
    subjects: list[Subject]

    def absence(self, subject: Subject) -> str | None:
        """Why no process speaks for the node."""
        if subject.live:
            return None
        if subject.kind == "vk":
            return "vk is not running, or cannot reach the consumer"
        if subject.refusal:
            return f"the hook leaves it alone: {subject.refusal}"
        if subject.distro == "kubernetes":
            return None
        if any(hook.live for hook in self.hooks):
            return "the hook's selector does not match it"
        return "the hook is not running"

    def tunnels(self, subject: Subject) -> list[TunnelState]:
        """One for each server. A dead process has none up, whatever it last said."""
        if subject.distro == "kubernetes":
            return []
        if subject.live and (reported := subject.report.get("tunnels")):
            return [
                TunnelState(each["server"], each["connected"], each.get("error"), each.get("via"))
                for each in reported
            ]
        cause = self.absence(subject) or "waiting for a certificate"
        return [TunnelState(self.supervisor(subject, url), False, cause) for url in self.servers]

    def supervisor(self, subject: Subject, url: str) -> str:
        return supervisor_url(url, subject.distro).removeprefix("https://")


def seconds_since(moment: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()


async def beats(api: Api, lease: Json | None, *, strict: bool = False) -> bool:
    """Whether the Lease is being renewed. Clocks differ, so in doubt watch it."""
    spec = (lease or {}).get("spec") or {}
    if not lease or not spec.get("holderIdentity") or not spec.get("renewTime"):
        return False
    age = seconds_since(spec["renewTime"])
    if 0 <= age < BEAT and not strict:
        return True
    # Two beats of silence in all, so that one slow renewal is not taken for death.
    deadline = asyncio.get_running_loop().time() + 2 * BEAT - min(max(age, 0), BEAT)
    while age < MAX_SKEW and asyncio.get_running_loop().time() < deadline:
        now = (await api.find(LEASES.of(lease)) or {}).get("spec") or {}
        if not now.get("holderIdentity") or now.get("renewTime") != spec["renewTime"]:
            return bool(now.get("holderIdentity"))
        await asyncio.sleep(LOOK_INTERVAL)
    return False


async def hooks(api: Api) -> list[Hook]:
    found = await api.items(LEASES.at(), {"labelSelector": HOOK_SELECTOR})
    alive = await asyncio.gather(*(beats(api, lease) for lease in found))
    return [Hook(lease, live, report_on(lease)) for lease, live in zip(found, alive, strict=True)]


async def take(api: Api, name: str | None = None) -> Survey:
    """Of every virtual node, or the one named. Raises VkError."""
    distro = cluster.distro_of(await cluster.reach(api))
    servers = await api.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
    nodes = {node["metadata"]["name"]: node for node in await api.items(NODES.at())}
    # A peering has its RuntimeClass even if vk has never run.
    classes = {each["metadata"]["name"]: each for each in await api.items(RUNTIME_CLASSES.at())}
    ours = {
        each for each in classes.keys() - nodes.keys() if PEERING_LABEL in labels_of(classes[each])
    }
    ours |= {each for each, node in nodes.items() if is_vks(node)}
    found = [] if name in ours else await hooks(api)
    key, _, value = LIQO_SELECTOR.partition("=")
    theirs = {n for n, node in nodes.items() if labels_of(node).get(key) == value}
    for hook in found:
        theirs |= hook.report.get("nodes", {}).keys() & nodes.keys()
        theirs |= hook.report.get("refused", {}).keys() & nodes.keys() & {name}
    known = sorted(ours | theirs)
    if name is not None and name not in known:
        others = f"It has: {listed(known)}." if known else "It has none."
        raise VkError(f"the consumer has no peering or Liqo node {name!r}. {others}")
    subjects = await asyncio.gather(
        *(
            _own(api, each, nodes.get(each), distro, classes.get(each))
            if each in ours
            else _hooked(api, each, nodes[each], distro, found)
            for each in ([name] if name else known)
        )
    )
    return Survey(discovery.servers_in(servers or {}), list(nodes.values()), found, subjects)


async def _own(
    api: Api, name: str, node: Json | None, distro: str, runtime_class: Json | None
) -> Subject:
    lease = await api.find(LEASES.at(leases.NAMESPACE, name))
    given_up = condition(node, "Ready").get("status") == "Unknown"  # By the consumer itself.
    live = node is not None and not given_up and await beats(api, lease)
    report = report_on(node)
    pods = await pods_on(api, name)
    distro = report.get("distro", distro)
    return Subject(name, "vk", node, pods, distro, lease, live, report, runtime_class=runtime_class)


async def _hooked(api: Api, name: str, node: Json, distro: str, found: list[Hook]) -> Subject:
    def worth(hook: Hook) -> tuple[bool, int]:
        return hook.live, sum(each["connected"] for each in hook.report["nodes"][name]["tunnels"])

    pods = await pods_on(api, name)
    if serving := [hook for hook in found if name in hook.report.get("nodes", {})]:
        best = max(serving, key=worth)
        report, distro = best.report["nodes"][name], best.report["distro"]
        return Subject(name, "liqo", node, pods, distro, best.lease, best.live, report)
    refusals = (hook.report.get("refused", {}).get(name) for hook in found if hook.live)
    refusal = next(filter(None, refusals), None)
    return Subject(name, "liqo", node, pods, distro, None, False, {}, refusal)
