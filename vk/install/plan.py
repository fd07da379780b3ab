"""All that `vk peer` checks and decides before it changes anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from vk import __version__, layout
from vk.config import Options
from vk.errors import VkError, listed
from vk.grants import rule
from vk.identity.store import SecretStore
from vk.install import (
    addresses,
    drain,
    enrol,
    network,
    preflight,
    volume_data,
    volume_setup,
    waiting,
)
from vk.install import provider as provider_half
from vk.install.addresses import ApiEndpoint
from vk.install.helm import Helm
from vk.install.release import INSTALL_RULES, SideRelease
from vk.kube import permissions
from vk.kube.api import Api
from vk.kube.resources import Json
from vk.layout import PeeringSide, annotations_of
from vk.names import parse_offload

DEFAULT_IMAGE = f"vk:{__version__}"

_WRITE = "get create patch delete"
# What the admin must also be allowed in the cluster that vk runs in.
_DEPLOYMENT_RULES = [
    rule(_WRITE, "deployments", "apps"),
    rule("list", "replicasets", "apps"),
    rule(_WRITE, "poddisruptionbudgets", "policy"),
]
_CONSUMER_RULES = [
    *INSTALL_RULES,
    *enrol.RULES,
    rule("get", "nodes nodes/proxy pods/log"),
    rule(_WRITE, "runtimeclasses", "node.k8s.io"),
]

Say = Callable[[str], None]  # Prints a line of progress.


@dataclass(frozen=True)
class PeerRequest:
    """What the user asked of `vk peer`."""

    name: str
    namespaces: Mapping[str, str]
    values: Json  # For the chart, from --values and the flags.
    options: Options  # Those in `values`, and those that are only flags.
    run_on: str | None  # None leaves vk where it runs now.
    remote_server: str | None
    allow_partial: bool
    ambiguity: str | None  # Why the consumer may not be the cluster that the user means.
    rotate_link_keys: bool = False


@dataclass(frozen=True)
class Plan:
    request: PeerRequest
    consumer: SideRelease
    provider: SideRelease
    run_on: str
    ran_on: str | None  # None unless the chart already runs vk for this peering.
    to_consumer: ApiEndpoint
    to_provider: ApiEndpoint | None  # None when vk runs there.
    values: Json  # For both releases.

    @property
    def daemon_side(self) -> SideRelease:
        """The side that vk runs on."""
        return self.provider if self.run_on == "provider" else self.consumer

    @property
    def other_side(self) -> SideRelease:
        return self.consumer if self.run_on == "provider" else self.provider

    @property
    def moves_keys_to_provider(self) -> bool:
        return self.run_on == "provider" and self.ran_on != "provider"


async def make(request: PeerRequest, admin: Api, remote: Api, say: Say) -> Plan:
    """Raises VkError."""
    name, mapped, options = request.name, request.namespaces, request.options
    say("Checking helm and both clusters")
    helm = await Helm.find()
    cluster = await preflight.check_cluster(admin, _CONSUMER_RULES)
    consumer = SideRelease(admin, name, cluster.uid, mapped, cluster, helm)
    provider = await provider_half.connect(helm, remote, consumer.peering)
    existing = await preflight.check_name(admin, name, provider.cluster)
    if request.ambiguity and not existing.runtime_class:
        raise VkError(request.ambiguity)

    say(f"Checking the name {name} and its namespaces")
    old = await consumer.installed_values()
    ran_on = await _runs_on(consumer, existing.runtime_class) or old.get("runOn")
    run_on = request.run_on or ran_on or "consumer"
    if ran_on not in (None, run_on) and not old.get("autonomy"):
        await _refuse_move(admin, name)
    side = provider if run_on == "provider" else consumer
    for each in (consumer, provider) if options.network else (side,):
        await permissions.require(each.api, _DEPLOYMENT_RULES, each.release_namespace)
    if not options.network:
        await network.refuse_turning_off(provider)
    await enrol.check_store(
        SecretStore(side.api, side.release_namespace, side.keys_secret), name, cluster.uid
    )
    before = {**existing.namespaces, **parse_offload(name, old.get("offload", ()))}
    warnings = await preflight.check_consumer(
        consumer, mapped, before, autonomy=options.autonomy, network=options.network
    )
    warnings += await network.check_exposed(admin, options.expose)
    await consumer.check_namespace()
    warnings += await provider_half.check(provider, options)
    if options.volumes:
        warnings += await volume_setup.check_consumer(admin, name, mapped)
    warnings += await volume_data.stranded(
        consumer, provider, mapped.values() if options.volumes else ()
    )
    for warning in warnings:
        say(f"warning: {warning}")

    values = {"image": old.get("image", DEFAULT_IMAGE)} | request.values | {"runOn": run_on}
    to_provider = None
    if run_on == "provider" or options.server:
        to_consumer = await addresses.for_other_cluster(admin, options.server, "--server")
        values["server"] = to_consumer.server
    else:
        to_consumer = await addresses.for_own_pods(admin)
    if run_on == "consumer":
        to_provider = await addresses.for_other_cluster(
            remote, request.remote_server, "--remote-server"
        )
        if not (options.pod_api_server or options.server or options.network):
            values["podApiServer"] = await _pod_api_server(admin, say)
    elif request.remote_server:
        raise VkError("--remote-server has no use when vk runs in the provider. Leave it out.")
    await side.manifests(values)  # Fails now if the values do not fit the chart's schema.
    return Plan(request, consumer, provider, run_on, ran_on, to_consumer, to_provider, values)


async def _refuse_move(consumer: Api, name: str) -> None:
    """A move stops vk before its new pods are known to work, and a NotReady node loses its pods."""
    if pods := await drain.at_stake(consumer, name):
        raise VkError(
            f"if vk did not start in its new place, {listed(map(layout.full_name, pods))} "
            "would be evicted. Before changing --run-on, delete the node's pods, or peer with "
            "--autonomy where vk runs now."
        )


async def _runs_on(consumer: PeeringSide, runtime_class: Json | None) -> str | None:
    """Where the chart runs vk now. Refuses a peering that helm alone or `vk run` has."""
    name, marks = consumer.name, annotations_of(runtime_class)
    release = marks.get(layout.RELEASE_ANNOTATION)
    if release and release != f"{consumer.release_namespace}/{name}":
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


async def _pod_api_server(admin: Api, say: Say) -> str:
    """A name or a balancer's address for the consumer, which vk's pods could not find out.

    Returns nothing for one server's own address, since the daemon can then choose a live server.
    """
    try:
        server = (await addresses.for_other_cluster(admin, None, "--pod-api-server")).server
    except VkError as error:
        say(f"warning: offloaded pods cannot use the consumer's API: {error}")
        return ""
    return "" if addresses.is_among(server, await addresses.advertised(admin)) else server
