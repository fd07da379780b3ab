"""All that `vk peer` checks and decides before it changes anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from vk import __version__, layout
from vk.errors import VkError, listed
from vk.identity.store import SecretStore
from vk.install import checks, drain, enrol, grants, preflight, routes, waiting
from vk.install.grants import rule
from vk.install.helm import Helm, Release
from vk.install.routes import Route
from vk.kube.api import Api
from vk.kube.resources import NAMESPACES, Json
from vk.kube.status import deleting
from vk.layout import Side, annotations_of, labels_of
from vk.names import PEERING_LABEL, Peering, parse_offload
from vk.node.placement import Placement

DEFAULT_IMAGE = f"vk:{__version__}"

_RBAC = "rbac.authorization.k8s.io"
_WRITE = "get create patch delete"
_INSTALL_RULES = [
    rule(_WRITE, "clusterroles clusterrolebindings roles rolebindings", _RBAC),
    rule("bind escalate", "clusterroles roles", _RBAC),
    rule(f"list {_WRITE}", "namespaces secrets serviceaccounts services"),
    rule("list delete", "pods"),
]
_RUN_RULES = [
    rule(_WRITE, "deployments", "apps"),
    rule("list", "replicasets", "apps"),
    rule(_WRITE, "poddisruptionbudgets", "policy"),
]
_PROVIDER_RULES = [*_INSTALL_RULES, *grants.PROVIDER_CLUSTER_RULES]
_CONSUMER_RULES = [
    *_INSTALL_RULES,
    *enrol.RULES,
    rule("get", "nodes nodes/proxy pods/log"),
    rule(_WRITE, "runtimeclasses", "node.k8s.io"),
]

Say = Callable[[str], None]


@dataclass(frozen=True)
class Wish:
    name: str
    namespaces: Mapping[str, str]
    run_on: str | None  # None keeps the placement of a peering that exists.
    server: str | None
    remote_server: str | None
    pod_security: str | None
    allow_partial: bool
    values: Json
    placement: Placement  # As in `values`.
    doubt: str | None = None  # Why the consumer may not be the cluster that the user means.


@dataclass(frozen=True)
class Plan:
    wish: Wish
    helm: Helm
    consumer: Side
    provider: Side
    run_on: str
    ran_on: str | None
    to_consumer: Route
    to_provider: Route | None  # None when vk runs there.
    shared_values: Json
    versions: Mapping[str, str]

    @property
    def peering(self) -> Peering:
        return Peering(self.wish.name, self.consumer.consumer_id, self.wish.namespaces)

    @property
    def host(self) -> Side:
        """The side that vk runs on."""
        return self.provider if self.run_on == "provider" else self.consumer

    @property
    def other(self) -> Side:
        return self.consumer if self.run_on == "provider" else self.provider

    def release(self, side: Side) -> Release:
        return self.helm.release(side.api, side.home, side.name)

    def values(self, side: Side) -> Json:
        return self.shared_values | {"side": side.api.role}

    async def manifests(self, side: Side) -> str:
        version = self.versions[side.api.role]
        return await self.helm.template(
            layout.CHART, side.home, side.name, self.values(side), version
        )


async def make(wish: Wish, admin: Api, remote: Api, say: Say) -> Plan:
    """Raises VkError."""
    name = wish.name
    say("Checking helm and both clusters")
    helm = await Helm.find()
    clusters = await preflight.identify(name, admin, remote, _CONSUMER_RULES, _PROVIDER_RULES)
    consumer, provider, runtime_class = clusters.consumer, clusters.provider, clusters.runtime_class
    consumer_id = consumer.consumer_id
    if wish.doubt and not runtime_class:
        raise VkError(wish.doubt)

    say(f"Checking the name {name} and its namespaces")
    old = await _installed_values(helm, consumer)
    await _installed_values(helm, provider)
    ran_on = await _runs_on(consumer, runtime_class) or old.get("runOn")
    run_on = wish.run_on or ran_on or "consumer"
    if ran_on not in (None, run_on) and not old.get("autonomy"):
        await _refuse_move(admin, name)
    host = provider if run_on == "provider" else consumer
    await checks.rights(host.api, _RUN_RULES, host.home)
    await enrol.check_store(SecretStore(host.api, host.home, host.keys_secret), name, consumer_id)
    before = {**clusters.offloaded, **parse_offload(name, old.get("offload", ()))}
    autonomy, scales = (bool(wish.values.get(key)) for key in ("autonomy", "capacity"))
    warnings = await preflight.check_consumer(consumer, wish.namespaces, before, autonomy=autonomy)
    await preflight.check_provider(provider, wish.namespaces)
    warnings += await preflight.check_placement(remote, wish.placement, scales=scales)
    for side in (consumer, provider):
        await _check_home(side)
    for warning in warnings:
        say(f"warning: {warning}")

    values = {"image": old.get("image", DEFAULT_IMAGE)} | wish.values
    to_provider = None
    if run_on == "provider" or wish.server:
        to_consumer = await routes.from_outside(admin, wish.server, "--server")
        values["server"] = to_consumer.server
    else:
        to_consumer = await routes.inside(admin)
    if run_on == "consumer":
        to_provider = await routes.from_outside(remote, wish.remote_server, "--remote-server")
        if not values.get("podApiServer") and not wish.server:
            values["podApiServer"] = await _pod_api_server(admin, say)
    elif wish.remote_server:
        raise VkError("--remote-server has no use when vk runs in the provider. Leave it out.")
    values |= {
        "consumerId": consumer_id,
        "runOn": run_on,
        "offload": [f"{local}={remote}" for local, remote in wish.namespaces.items()],
        "enrol": layout.NO_HOOK,
    }
    plan = Plan(
        wish,
        helm,
        consumer,
        provider,
        run_on,
        ran_on,
        to_consumer,
        to_provider,
        values,
        clusters.versions,
    )
    await plan.manifests(host)  # Holds the values against the chart's schema.
    return plan


async def _installed_values(helm: Helm, side: Side) -> Json:
    """Raises VkError if somebody else's release stands where this one would."""
    values = await helm.release(side.api, side.home, side.name).values()
    if values is not None and not side.made(values):
        raise VkError(
            f"the {side.api.role} has a Helm release {side.home}/{side.name} that `vk peer` did "
            "not make. Change it with helm, or choose another name."
        )
    return values or {}


async def _refuse_move(consumer: Api, name: str) -> None:
    """The old vk stops before the new one is known to work, and a NotReady node loses its pods."""
    if pods := await drain.at_stake(consumer, name):
        raise VkError(
            f"if vk did not start in its new place, {listed(map(layout.full_name, pods))} "
            "would be evicted. Before changing --run-on, delete the node's pods, or peer with "
            "--autonomy where vk runs now."
        )


async def _runs_on(consumer: Side, runtime_class: Json | None) -> str | None:
    """Where the chart runs vk now. Raises VkError if the peering is somebody else's to change."""
    name, marks = consumer.name, annotations_of(runtime_class)
    release = marks.get(layout.RELEASE_ANNOTATION)
    if release and release != f"{consumer.home}/{name}":
        raise VkError(
            f"the peering {name} is the Helm release {release}, which `vk peer` did not make. "
            f"Change it with helm, or remove it first with `vk unpeer {name}`."
        )
    if runtime_class and not release and (host := await waiting.running_daemon(consumer.api, name)):
        raise VkError(
            f"`vk run {name}` is running on {host}. Stop it and run this again; "
            "its pods keep running meanwhile."
        )
    return marks.get(layout.RUN_ON_ANNOTATION)


async def _check_home(side: Side) -> None:
    home = await side.api.find(NAMESPACES.named(side.home))
    if home and not deleting(home) and PEERING_LABEL in labels_of(home) and not side.owns(home):
        raise VkError(
            f"the {side.api.role}'s namespace {side.home} belongs to another peering. "
            "Choose another name."
        )


async def _pod_api_server(admin: Api, say: Say) -> str:
    """A name or a balancer's address for the consumer, which vk's pods could not find out.

    One server's own address dies with that server, so the daemon is left to choose a live one.
    """
    try:
        server = (await routes.from_outside(admin, None, "--pod-api-server")).server
    except VkError as error:
        say(f"warning: offloaded pods cannot use the consumer's API: {error}")
        return ""
    return "" if routes.is_among(server, await routes.advertised(admin)) else server
