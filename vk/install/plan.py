"""All that `vk peer` checks and decides before it changes anything."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from vk.daemon.grants import rule
from vk.errors import VkError, listed
from vk.identity.store import SecretStore
from vk.install import (
    accounts,
    addresses,
    changes,
    drain,
    enrol,
    image,
    network,
    policies,
    preflight,
    volume_data,
    volume_setup,
    waiting,
    webhook,
)
from vk.install import provider as provider_half
from vk.install.addresses import ApiEndpoint
from vk.install.guest import GuestSide
from vk.install.helm import Helm
from vk.install.release import INSTALL_RULES, SideRelease
from vk.install.request import PeerRequest
from vk.kube import permissions
from vk.kube.api import Api
from vk.kube.resources import Json
from vk.peering import config, layout
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import parse_offload
from vk.pods.tolerations import stays_bound

_WRITE = "get create patch delete"
# What the admin must also be allowed in a cluster that runs pods of vk's.
DEPLOYMENT_RULES = [
    rule(_WRITE, "deployments", "apps"),
    rule("list", "replicasets", "apps"),
    rule(_WRITE, "poddisruptionbudgets", "policy"),
]
_CONSUMER_RULES = [
    *INSTALL_RULES,
    *enrol.RULES,
    policies.ADMIN_RULE,
    rule("get", "nodes nodes/proxy pods/log"),
    rule(_WRITE, "runtimeclasses", "node.k8s.io"),
]

Say = Callable[[str], None]  # Prints a line of progress.


@dataclass(frozen=True)
class Plan:
    request: PeerRequest
    consumer: SideRelease
    provider: SideRelease | GuestSide
    run_on: str
    ran_on: str | None  # None unless the chart already runs vk for this peering.
    to_consumer: ApiEndpoint
    to_provider: ApiEndpoint | None  # None when vk runs there.
    values: Json  # For both releases.
    changes: list[changes.Change]

    @property
    def daemon_side(self) -> SideRelease:
        """The side that vk runs on."""
        if self.run_on == "provider" and isinstance(self.provider, SideRelease):
            return self.provider
        return self.consumer

    @property
    def other_side(self) -> SideRelease | GuestSide:
        return self.consumer if self.run_on == "provider" else self.provider

    @property
    def releases(self) -> list[SideRelease]:
        """In the order in which they are installed. A guest has none in the provider."""
        return [
            each for each in (self.other_side, self.daemon_side) if isinstance(each, SideRelease)
        ]

    @property
    def releases_with_pods(self) -> list[SideRelease]:
        return [
            each for each in self.releases if _runs_pods(each, self.run_on, self.request.options)
        ]

    @property
    def moves_keys_to_provider(self) -> bool:
        return self.run_on == "provider" and self.ran_on != "provider"


def _runs_pods(side: SideRelease, run_on: str, options: Options) -> bool:
    """Whether it has vk, a gateway or the webhook."""
    has_webhook = bool(options.place) and not side.is_provider
    return side.api.role == run_on or options.network or has_webhook


async def connect_consumer(admin: Api, name: str) -> SideRelease:
    """The consumer, so far with no namespaces. Raises VkError."""
    helm = await Helm.find()
    cluster = await preflight.check_cluster(admin, _CONSUMER_RULES)
    return SideRelease(admin, name, cluster.uid, {}, cluster, helm)


async def make(
    request: PeerRequest,
    consumer: SideRelease,
    provider: SideRelease | GuestSide,
    old: Json,
    say: Say,
) -> Plan:
    """`old` is the values of the consumer's release. Raises VkError."""
    name, admin, options = request.name, consumer.api, request.options
    existing = await preflight.check_name(admin, name, provider.cluster)
    if (ambiguity := request.kubeconfigs.ambiguity()) and not existing.runtime_class:
        raise VkError(ambiguity)

    say(f"Checking the name {name} and its namespaces")
    ran_on = await _runs_on(consumer, existing.runtime_class) or old.get("runOn")
    run_on = request.flags.run_on or ran_on or "consumer"
    if ran_on not in (None, run_on) and not old.get("autonomy"):
        await _refuse_move(admin, name)
    side = provider if run_on == "provider" else consumer
    for each in (consumer, provider):
        if isinstance(each, SideRelease) and _runs_pods(each, run_on, options):
            await permissions.require(each.api, DEPLOYMENT_RULES, each.release_namespace)
    record = await enrol.check_store(
        SecretStore(side.api, side.release_namespace, side.keys_secret), name, consumer.consumer_id
    )
    before = {**existing.namespaces, **parse_offload(name, old.get("offload", ()))}
    for warning in await _check(request, consumer, provider, before):
        say(f"warning: {warning}")

    default = image.default(old.get("image"), image.published(), reuse=request.flags.reuse)
    values = {"image": default} | request.values | {"runOn": run_on}
    if request.flags.reuse and record and record.server == options.server:
        # This admin's kubeconfig may lack the proxy or the TLS name that vk's pods need.
        to_consumer = ApiEndpoint(record.server, None, record.tls_name, record.proxy_url)
    elif run_on == "provider" or options.server:
        to_consumer = await addresses.for_other_cluster(admin, options.server, "--server")
        values["server"] = to_consumer.server
    else:
        to_consumer = await addresses.for_own_pods(admin)
    stored = await accounts.stored(consumer) if ran_on == "consumer" else None
    was_at = stored[0] if stored else None
    to_provider = await _provider_endpoint(request, provider, run_on, was_at)
    if to_provider and not (options.pod_api_server or options.server or options.network):
        values["podApiServer"] = await _pod_api_server(admin, say)

    level = await provider_half.chosen_level(provider)
    new_level = options.pod_security or (level if request.flags.reuse else None)
    difference = changes.between(
        _settings(name, old, level, was_at) if old else {},
        _settings(name, consumer.complete(values), new_level, to_provider),
    )
    if options.volumes:
        claims = await volume_data.to_relabel(consumer, provider, request.namespaces.values())
        difference = [*map(changes.relabelling, claims), *difference]
    plan = Plan(
        request, consumer, provider, run_on, ran_on, to_consumer, to_provider, values, difference
    )
    await plan.daemon_side.manifests(values)  # Fails now if the values do not fit the schema.
    return plan


async def _check(
    request: PeerRequest,
    consumer: SideRelease,
    provider: SideRelease | GuestSide,
    before: Mapping[str, str],
) -> list[str]:
    """Check what the options need of each cluster. Returns warnings."""
    admin, mapped, options = consumer.api, request.namespaces, request.options
    if not options.network:
        await network.refuse_turning_off(provider, {*before.values(), *mapped.values()})
    if options.place:
        await permissions.require(admin, webhook.RULES)
    warnings = await preflight.check_consumer(consumer, mapped, before, network=options.network)
    warnings += await network.check_exposed(admin, options.expose)
    await consumer.check_namespace()
    if isinstance(provider, SideRelease):
        warnings += await provider_half.check(provider, options)
    if options.volumes:
        warnings += await volume_setup.check_consumer(admin, consumer.name, mapped)
    served = mapped.values() if options.volumes else ()
    return warnings + await volume_data.stranded(consumer, provider, served)


async def _provider_endpoint(
    request: PeerRequest, provider: SideRelease | GuestSide, run_on: str, was_at: ApiEndpoint | None
) -> ApiEndpoint | None:
    given = request.flags.remote_server
    if run_on == "provider":
        if given:
            raise VkError("--remote-server has no use when vk runs in the provider. Leave it out.")
        return None
    if isinstance(provider, GuestSide):
        return provider.endpoint
    if request.flags.reuse and was_at and not given:
        return was_at
    return await addresses.for_other_cluster(provider.api, given, "--remote-server")


def _settings(
    name: str, values: Json, level: str | None, to_provider: ApiEndpoint | None
) -> changes.Settings:
    options = Options(**config.from_values(values), pod_security=level)
    flags = {
        "--image": values.get("image"),
        "--run-on": values.get("runOn"),
        "--remote-server": to_provider.server if to_provider else None,
    }
    return changes.settings(values, options, parse_offload(name, values["offload"]), flags)


async def _refuse_move(consumer: Api, name: str) -> None:
    """A move stops vk before its new pods are known to work, and a NotReady node loses its pods."""
    if pods := [pod for pod in await drain.at_stake(consumer, name) if not stays_bound(pod)]:
        raise VkError(
            f"if vk did not start in its new place, {listed(map(layout.full_name, pods))} "
            "would be evicted. Before changing --run-on, delete them, or peer with "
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
