"""Reads what the consumer knows about its virtual nodes, for `vk status` and `vk doctor`."""

import asyncio
import time
from dataclasses import dataclass, replace

from msgspec import UNSET

from vk.copies.placeholders import is_placeholder
from vk.diagnose import installation, network, placement
from vk.diagnose.findings import Kind
from vk.diagnose.installation import Installation, if_allowed
from vk.diagnose.probe import pods_on
from vk.errors import VkError, listed
from vk.identity.state import RECORD
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import (
    ENDPOINT_SLICES,
    LEASES,
    NAMESPACES,
    NODES,
    RUNTIME_CLASSES,
    SECRETS,
    Json,
    seconds,
)
from vk.kube.status import condition
from vk.liqo.nodes import is_vk_node
from vk.node import lease as leases
from vk.peering import dynamic
from vk.peering.layout import (
    GUEST_ANNOTATION,
    NETWORK_ANNOTATION,
    annotations_of,
    labels_of,
    release_namespace_of,
)
from vk.peering.names import HOOK_SELECTOR, LIQO_SELECTOR, PEERING_LABEL
from vk.peering.placement import Place
from vk.peering.release import read_options
from vk.peering.report import (
    DaemonReport,
    HookReport,
    ProviderState,
    RelayReport,
    RemoteRelease,
    TunnelState,
    read_report,
)
from vk.supervisors import discovery
from vk.supervisors.tunnels import supervisor_url

RENEWAL_DUE = leases.RENEW_INTERVAL + 3.0  # A running holder renews its Lease within this time.
MAX_SKEW = 300.0  # Clocks further apart than this already break new certificates.
POLL_INTERVAL = 0.25
DRY_RUNS = 8  # For each mode of --place. A namespace that is missing or full shows nothing.


@dataclass(frozen=True)
class Hook:
    """One replica of the Liqo hook."""

    lease: Json
    live: bool
    report: HookReport


@dataclass(frozen=True)
class VirtualNode:
    """What the consumer shows of one peering, or of one node that the Liqo hook serves."""

    name: str
    node: Json | None  # None if vk has never registered it.
    pods: list[Json]
    distro: str
    lease: Json | None  # The Lease of the process that holds the node's tunnels.
    live: bool  # Whether that process renews it. If not, the report is out of date.
    report: DaemonReport | RelayReport
    refusal: str | None = None  # Why the hook leaves it alone.
    runtime_class: Json | None = None
    gateways: network.Gateways | None = None  # None without --network.
    installation: Installation | None = None  # None unless the chart runs vk.
    has_keys: bool | None = None  # Whether the release's Secret has them. None if unknown.
    placement_problem: str | None = None  # Why --place is not in force.

    @property
    def kind(self) -> Kind:
        return Kind.VK if isinstance(self.report, DaemonReport) else Kind.LIQO

    @property
    def installed(self) -> bool:
        """Whether the peering has a Helm release in the consumer, unlike one from `vk run`."""
        return self.installation is not None

    @property
    def is_older(self) -> bool:
        """Whether the report is from a vk that predates conditions and the options ConfigMap."""
        report = self.report
        return (
            isinstance(report, DaemonReport) and bool(report.version) and report.conditions is UNSET
        )

    @property
    def guest(self) -> str | None:
        """The provider's name for the consumer, if the peering came from an invitation."""
        values = self.installation.values if self.installation else {}
        return values.get("guest") or annotations_of(self.runtime_class).get(GUEST_ANNOTATION)

    @property
    def remote(self) -> RemoteRelease | None:
        """What the provider calls the peering, once vk has joined it."""
        return self.report.remote or None if isinstance(self.report, DaemonReport) else None

    @property
    def workloads(self) -> list[Json]:
        """The node's pods, without vk's placeholders."""
        return [pod for pod in self.pods if self.kind is not Kind.VK or not is_placeholder(pod)]

    @property
    def provider(self) -> ProviderState:
        """The provider's state as vk reports it. Empty for a Liqo node: the hook cannot tell."""
        return self.report.provider if isinstance(self.report, DaemonReport) else ProviderState()


@dataclass(frozen=True)
class Snapshot:
    servers: list[str]  # The URL of each API server.
    nodes: list[Json]
    hooks: list[Hook]
    virtual_nodes: list[VirtualNode]

    def why_unserved(self, virtual: VirtualNode) -> str | None:
        """Say why neither vk nor the hook serves the node. None if one does, or none must."""
        if virtual.live:
            return None
        if virtual.kind is Kind.VK:
            return "vk is not running, or cannot reach the consumer"
        if virtual.refusal:
            return f"the hook leaves it alone: {virtual.refusal}"
        if virtual.distro == "kubernetes":
            return None
        if any(hook.live for hook in self.hooks):
            return "the hook's selector does not match it"
        return "the hook is not running"

    def tunnels(self, virtual: VirtualNode) -> list[TunnelState]:
        """Return the state of the node's tunnel to each server.

        If vk or the hook has stopped, all are down, whatever it last reported.
        """
        if virtual.distro == "kubernetes":
            return []
        if virtual.live and virtual.report.tunnels:
            return virtual.report.tunnels
        cause = self.why_unserved(virtual) or "waiting for a certificate"
        return [TunnelState(self.supervisor(virtual, url), False, cause) for url in self.servers]

    def supervisor(self, virtual: VirtualNode, url: str) -> str:
        """Return the HOST:PORT of the supervisor that belongs to the API server at `url`."""
        return supervisor_url(url, virtual.distro).removeprefix("https://")

    def too_few_tunnels(self, virtual: VirtualNode) -> str | None:
        """Return a message if vk knows fewer servers than there are, as with --supervisor."""
        known = len(self.tunnels(virtual))
        if 0 < known < len(self.servers):
            return f"it knows {known} of the consumer's {len(self.servers)} servers"
        return None


async def is_renewed(api: Api, lease: Json | None, *, strict: bool = False) -> bool:
    """Whether the Lease is being renewed.

    Clocks may differ, so unless its last renewal looks recent, this waits for the next one.
    With `strict`, it always waits.
    """
    spec = (lease or {}).get("spec") or {}
    if not lease or not spec.get("holderIdentity") or not spec.get("renewTime"):
        return False
    age = time.time() - seconds(spec["renewTime"])
    if 0 <= age < RENEWAL_DUE and not strict:
        return True
    # Allow time for two renewals, so that a slow one does not look like a stopped process.
    deadline = asyncio.get_running_loop().time() + 2 * RENEWAL_DUE - min(max(age, 0), RENEWAL_DUE)
    while age < MAX_SKEW and asyncio.get_running_loop().time() < deadline:
        now = (await api.find(LEASES.of(lease)) or {}).get("spec") or {}
        if not now.get("holderIdentity") or now.get("renewTime") != spec["renewTime"]:
            return bool(now.get("holderIdentity"))
        await asyncio.sleep(POLL_INTERVAL)
    return False


async def list_hooks(api: Api) -> list[Hook]:
    found = await api.items(LEASES.at(), {"labelSelector": HOOK_SELECTOR})
    alive = await asyncio.gather(*(is_renewed(api, lease) for lease in found))
    return [
        Hook(lease, live, read_report(HookReport, lease))
        for lease, live in zip(found, alive, strict=True)
    ]


async def take_snapshot(api: Api, name: str | None = None) -> Snapshot:
    """Read the state of every virtual node, or of the one named.

    Raises VkError if the consumer cannot be read, or has no such node.
    """
    distro = cluster.distro_of(await cluster.reach(api))
    servers = await api.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
    nodes = {node["metadata"]["name"]: node for node in await api.items(NODES.at())}
    # A peering has its RuntimeClass even if vk has never run.
    classes = {each["metadata"]["name"]: each for each in await api.items(RUNTIME_CLASSES.at())}
    vk_names = {
        each for each in classes.keys() - nodes.keys() if PEERING_LABEL in labels_of(classes[each])
    }
    vk_names |= {each for each, node in nodes.items() if is_vk_node(node)}
    homes = await installation.find_in_consumer(api, list(classes.values()))
    vk_names |= homes.keys() - nodes.keys()
    hooks = [] if name in vk_names else await list_hooks(api)
    key, _, value = LIQO_SELECTOR.partition("=")
    liqo_names = {n for n, node in nodes.items() if labels_of(node).get(key) == value}
    for hook in hooks:
        liqo_names |= hook.report.nodes.keys() & nodes.keys()
        liqo_names |= hook.report.refused.keys() & nodes.keys() & {name}
    known = sorted(vk_names | liqo_names)
    if name is not None and name not in known:
        others = f"It has: {listed(known)}." if known else "It has none."
        raise VkError(f"the consumer has no peering or Liqo node {name!r}. {others}")
    virtual_nodes = await asyncio.gather(
        *(
            _vk_node(api, each, nodes.get(each), distro, classes.get(each), homes.get(each))
            if each in vk_names
            else _liqo_node(api, each, nodes[each], distro, hooks)
            for each in ([name] if name else known)
        )
    )
    return Snapshot(discovery.servers_in(servers or {}), list(nodes.values()), hooks, virtual_nodes)


async def glance(api: Api, name: str) -> Snapshot:
    """Read one installed peering with few requests and no wait: without its pods or each object.

    vk counts as running if the Node's report is from one of its present pods.
    """
    node, runtime_class = (
        await api.find(NODES.named(name)),
        await api.find(RUNTIME_CLASSES.named(name)),
    )
    namespace = release_namespace_of(runtime_class) or f"vk-{name}"
    home = await installation.read(api, name, namespace, each_object=False)
    report = read_report(DaemonReport, node)
    live = report.replica.rpartition("_")[0] in [
        p["metadata"]["name"] for p in home.pods_of("node")
    ]
    distro = report.distro or "kubernetes"
    virtual = VirtualNode(name, node, [], distro, None, live, report, None, runtime_class)
    return Snapshot([], [], [], [await _with_installation(api, virtual, home)])


async def _vk_node(
    api: Api,
    name: str,
    node: Json | None,
    distro: str,
    runtime_class: Json | None,
    namespace: str | None,
) -> VirtualNode:
    """Read one peering. `namespace` is that of its release, if it seems to have one."""
    lease = await api.find(LEASES.at(leases.NAMESPACE, name))
    # The consumer sets Ready to Unknown once the Lease has not been renewed for a long time.
    timed_out = condition(node, "Ready").get("status") == "Unknown"
    live = node is not None and not timed_out and await is_renewed(api, lease)
    report, pods = read_report(DaemonReport, node), await pods_on(api, name)
    distro = report.distro or distro
    virtual = VirtualNode(name, node, pods, distro, lease, live, report, None, runtime_class)
    # `vk run` marks no RuntimeClass, and may have the name of a peering that left its namespace.
    if namespace is None or (runtime_class and not release_namespace_of(runtime_class)):
        return virtual
    home = await installation.read(api, name, namespace, each_object=True)
    keys = await if_allowed(api.find(SECRETS.at(namespace, f"vk-{name}-keys")), {})
    has_keys = None if keys == {} else RECORD in ((keys or {}).get("data") or {})
    virtual = replace(virtual, has_keys=has_keys, placement_problem=await _try_placing(api, home))
    return await _with_installation(api, virtual, home)


async def _try_placing(api: Api, home: Installation) -> str | None:
    """Return why --place is not in force, from dry runs in a few namespaces of each mode."""
    try:
        options, _ = read_options(home.name, home.options or {})
    except VkError:
        return None  # Another condition says so.
    tried = options.placed(Place.ALWAYS)[:DRY_RUNS] + options.placed(Place.OVERFLOW)[:DRY_RUNS]
    for mode in (Place.ALWAYS, Place.OVERFLOW) if options.dynamic_namespaces else ():
        query = {"labelSelector": f"{dynamic.label(home.name)}={mode}"}
        found = await if_allowed(api.items(NAMESPACES.at(), query), [])
        usable = (each for each in found if not dynamic.refusal(each, home.name, [home.namespace]))
        tried += [each["metadata"]["name"] for each in usable][:DRY_RUNS]
    for namespace, cause in (await placement.problems(api, home.name, tried)).items():
        return f"--place is not in force in {namespace}: {cause.rstrip('.')}"
    return None


async def _with_installation(api: Api, virtual: VirtualNode, home: Installation) -> VirtualNode:
    """Add the release to what is known of the node, and with --network the gateways' status."""
    marked = annotations_of(virtual.runtime_class).get(NETWORK_ANNOTATION) == "true"
    has_network = home.values.get("network", marked)
    gateways = await network.ask_gateways(api, home.name, home.namespace) if has_network else None
    return replace(virtual, installation=home, gateways=gateways)


async def _liqo_node(
    api: Api, name: str, node: Json, distro: str, hooks: list[Hook]
) -> VirtualNode:
    """Read one of Liqo's nodes, as the healthiest replica of the hook reports it."""

    def health(hook: Hook) -> tuple[bool, int]:
        """Rank a hook by whether it is live, and then by its connected tunnels for the node."""
        return hook.live, sum(each.connected for each in hook.report.nodes[name].tunnels)

    pods = await pods_on(api, name)
    if serving := [hook for hook in hooks if name in hook.report.nodes]:
        best = max(serving, key=health)
        report, distro = best.report.nodes[name], best.report.distro or distro
        return VirtualNode(name, node, pods, distro, best.lease, best.live, report)
    refusals = (hook.report.refused.get(name) for hook in hooks if hook.live)
    refusal = next(filter(None, refusals), None)
    return VirtualNode(name, node, pods, distro, None, False, RelayReport(), refusal)
