"""All that `vk peer` and `vk offload` check and decide before they change anything."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

import msgspec

from vk.errors import VkError
from vk.install import (
    api_choice,
    changes,
    drain,
    enrol,
    guest,
    invitation,
    join,
    namespaces,
    preflight,
    release,
    routers,
    values,
    volume_data,
    waiting,
    webhook,
)
from vk.install.addresses import ApiEndpoint
from vk.install.changes import Flags
from vk.install.guest import GuestSide
from vk.install.helm import Helm
from vk.install.invitation import Invitation
from vk.install.kubeconfigs import Kubeconfigs, recall_provider
from vk.install.release import SideRelease, Target
from vk.install.waiting import Say
from vk.kube.api import Api
from vk.kube.permissions import rule
from vk.kube.resources import NODES, RUNTIME_CLASSES, Json
from vk.peering import config, dynamic, layout, remedies
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, annotations_of, full_name
from vk.peering.names import parse_offload

_CONSUMER_RULES = [
    *enrol.RULES,
    rule("get", "nodes nodes/proxy pods/log"),
    rule("get create patch delete", "runtimeclasses", "node.k8s.io"),
]
# RBAC lets the admin grant the agent only rights that the admin has.
_PROVIDER_RULES = [rule("list watch", "nodes pods")]


@dataclass(frozen=True, kw_only=True)
class Plan:
    flags: Flags
    kubeconfigs: Kubeconfigs
    options: Options
    consumer: SideRelease
    provider: SideRelease | GuestSide | None  # None for a private one that somebody else runs.
    # The consumer's release, and then the provider's. A guest has none there.
    targets: list[Target]
    before: Mapping[str, str]  # The namespaces that are offloaded now.
    to_consumer: ApiEndpoint  # As vk's pods reach it.
    to_provider: ApiEndpoint | None  # None if the provider dials, or has no address to dial.
    why_no_address: str | None
    changes: list[changes.Change]
    needs_consent: bool  # An invitation chose the namespaces, so the admin must agree.

    @property
    def served(self) -> dynamic.NamespaceSet:
        """The provider's namespaces that the peering is to serve."""
        return _served(self.consumer.namespaces, self.options, self.provider)


@dataclass(frozen=True)
class _Found:
    """The provider as this admin can reach it, and the namespaces to offload there."""

    provider: SideRelease | GuestSide | None
    mapped: dict[str, str]
    kubeconfigs: Kubeconfigs
    guest: str | None = None  # The consumer's name there, if somebody else runs the provider.
    needs_consent: bool = False


@contextlib.asynccontextmanager
async def planned(flags: Flags, kubeconfigs: Kubeconfigs, say: Say) -> AsyncIterator[Plan]:
    """Check everything, and yield a plan for `peer.apply` or `peer.render`. Raises VkError."""
    from_files, file = _read_inputs(flags, kubeconfigs)
    access = kubeconfigs.consumer()
    if not (flags.reuse or file or flags.request):
        kubeconfigs.provider()  # Report a bad kubeconfig before any request.
        hint = f"To keep a peering's options, run {remedies.peer_again(flags.name)}."
        kubeconfigs.require_one_named(hint)

    async with contextlib.AsyncExitStack() as stack:
        say("Checking helm and both clusters")
        admin, helm = await stack.enter_async_context(Api(access)), await Helm.find()
        consumer = await release.connect(helm, admin, flags.name, None, {}, _CONSUMER_RULES)
        installed = await consumer.installed_values()
        await _check_origin(flags, consumer, installed, file)

        if flags.request or _is_requested(installed):
            mapped = changes.choose_namespaces(flags, installed, [access.namespace])
            found = _Found(None, mapped, kubeconfigs, guest=flags.name)
        elif invited := file.guest if file else installed.get("guest"):
            server = flags.given.get("remote_server") or from_files.get("remoteServer")
            server = server or (installed.get("remoteServer") if flags.reuse else None)
            side = await stack.enter_async_context(guest.connect(consumer, invited, file, server))
            mapped, needs_consent = changes.choose_invited(flags, installed, side.terms.namespaces)
            found = _Found(side, mapped, kubeconfigs, invited, needs_consent)
        else:
            mapped = changes.choose_namespaces(flags, installed, [access.namespace])
            kubeconfigs = _with_provider(flags, consumer, kubeconfigs)
            remote = await stack.enter_async_context(Api(kubeconfigs.provider()))
            identity = flags.name, consumer.consumer_id, mapped
            provider = await release.connect(helm, remote, *identity, _PROVIDER_RULES)
            found = _Found(provider, mapped, kubeconfigs)
        consumer = dataclasses.replace(consumer, namespaces=mapped)
        yield await _decide(flags, from_files, consumer, installed, found, say)


def _read_inputs(flags: Flags, kubeconfigs: Kubeconfigs) -> tuple[Json, Invitation | None]:
    """Check the flags and read the files, so that a mistake there is reported first."""
    parse_offload(flags.name, flags.offload)
    from_files = values.read(flags.files)
    if not flags.reuse:
        changes.choose_values(flags, from_files, {})
    file = invitation.read(flags.invitation) if flags.invitation else None
    if sum(map(bool, (file, flags.request, kubeconfigs.names_provider))) > 1:
        raise VkError(
            "--invitation and --request each take the place of the provider's kubeconfig. "
            "Give only one."
        )
    return from_files, file


async def _decide(
    flags: Flags, from_files: Json, consumer: SideRelease, installed: Json, found: _Found, say: Say
) -> Plan:
    """Choose the values and the addresses, and check them against both clusters."""
    provider, name = found.provider, flags.name
    old = await _migrated_values(installed, consumer, provider)
    reusable = changes.without_derived(flags, old, consumer.api.access.server)
    chosen, options = _choose_values(flags, from_files, reusable, found)
    before = await _check(consumer, provider, options, old, found.kubeconfigs, say)

    to_consumer = await api_choice.to_consumer(flags, consumer, chosen, old)
    options = msgspec.structs.replace(options, server=options.server or chosen.get("server"))
    to_provider, why_no_address = None, None
    try:
        to_provider = await api_choice.to_provider(flags, consumer, provider, chosen)
    except VkError as error:
        if old or chosen.keys() & {"dialFrom", "remoteServer"}:
            raise
        why_no_address = str(error).rstrip(".")  # The provider may yet dial.
    if api_choice.needs_pod_api_server(flags, chosen, old):
        chosen |= await api_choice.pod_api_server(consumer.api, say)

    targets = [consumer.target(chosen, installed)]
    if isinstance(provider, SideRelease):
        targets.append(provider.target(chosen, await provider.installed_values()))
    if not flags.reuse or flags.files or flags.image:
        await targets[0].manifests()  # Fails now if the values do not fit the schema.
    difference = changes.between(_settings(name, old), _settings(name, targets[0].values))
    if options.volumes and provider:
        claims = await volume_data.to_relabel(consumer, provider, found.mapped.values())
        difference = [*map(changes.relabelling, claims), *difference]
    return Plan(
        flags=flags,
        kubeconfigs=found.kubeconfigs,
        options=options,
        consumer=consumer,
        provider=provider,
        targets=targets,
        before=before,
        to_consumer=to_consumer,
        to_provider=to_provider,
        why_no_address=why_no_address,
        changes=difference,
        needs_consent=found.needs_consent,
    )


def _choose_values(
    flags: Flags, from_files: Json, old: Json, found: _Found
) -> tuple[Json, Options]:
    """Return the chart's values and the options. Refuses those that the provider rules out."""
    by_request = {"dialFrom": "provider"} if found.provider is None else {}
    chosen, options = changes.choose_values(flags, from_files, old | by_request)
    chosen.setdefault("image", release.default_image(old.get("image"), reuse=flags.reuse))
    changes.check_namespaces(flags, options, found.mapped)
    if isinstance(found.provider, GuestSide):
        guest.check(found.provider.terms, found.mapped, options)
    if found.guest:
        chosen["guest"] = found.guest
        if (options.dial_from == "provider") != bool(by_request):
            raise VkError(
                "with --invitation the consumer dials, and with --request the provider. "
                "Leave out --dial-from."
            )
    return chosen, options


def _is_requested(installed: Json) -> bool:
    """Whether `vk peer --request` made the release that has these values."""
    return bool(installed.get("guest")) and installed.get("dialFrom") == "provider"


def _with_provider(flags: Flags, consumer: PeeringSide, given: Kubeconfigs) -> Kubeconfigs:
    """Under --reuse-values, add the provider that this machine remembers."""
    if not flags.reuse:
        return given
    known = recall_provider(flags.name, consumer.consumer_id, given)
    if not (known.names_provider or known.names_consumer):
        raise VkError(
            f"this machine does not know the provider of {flags.name}. Name it once, with "
            "--remote-kubeconfig or --remote-context."
        )
    return known


async def _check_origin(
    flags: Flags, consumer: SideRelease, old: Json, file: Invitation | None
) -> None:
    """Refuse to change how a peering was joined: by kubeconfig, invitation or request.

    Also refuse --reuse-values for a peering that `vk peer` did not install.
    """
    name, was = flags.name, old.get("guest")
    if flags.request or _is_requested(old):
        if not old and await consumer.api.find(NODES.named(name)):
            raise VkError(f"the consumer already has a node {name}. Choose another name.")
        if old and (file or not _is_requested(old) or not (flags.request or flags.reuse)):
            how = "comes" if _is_requested(old) else "does not come"
            raise VkError(
                f"the peering {name} {how} from --request. Change it with "
                f"{remedies.peer_again(name)}, or remove it first with `vk unpeer {name}`."
            )
        return
    if old:
        now = file.guest if file else was if flags.reuse else None
        is_foreign = now != was
    elif flags.reuse or file:
        paths = (NODES.named(name), RUNTIME_CLASSES.named(name))
        is_foreign = any([await consumer.api.find(path) for path in paths])
        if flags.reuse and (is_foreign or not file):
            raise changes.nothing_to_reuse(name, has_node=is_foreign)
    else:
        return
    if is_foreign and was and not file:
        raise VkError(
            f"the peering {name} comes from an invitation, and needs no kubeconfig for the "
            f"provider. Change it with {remedies.peer_again(name)}."
        )
    if is_foreign:
        raise VkError(
            f"the consumer already has a node {name}, which this invitation did not make. "
            f"Choose another name, or remove it first with `vk unpeer {name}`."
        )


async def _migrated_values(old: Json, consumer: PeeringSide, provider: PeeringSide | None) -> Json:
    """Add to the values of a release with `runOn` the options that it stored elsewhere."""
    if "runOn" not in old or not isinstance(provider, SideRelease):
        return old
    found = {}
    if level := await namespaces.stored_level(provider):
        found["podSecurity"] = level
    if stored := await join.stored_endpoint(consumer):
        found["remoteServer"] = stored.server
    return found | values.from_before_the_agent(old)


async def _check(
    consumer: SideRelease,
    provider: SideRelease | GuestSide | None,
    options: Options,
    old: Json,
    kubeconfigs: Kubeconfigs,
    say: Say,
) -> dict[str, str]:
    """Check the name, and what the options need of each cluster. Returns the old namespaces."""
    admin, name, mapped = consumer.api, consumer.name, consumer.namespaces
    existing = await preflight.check_name(admin, name, provider.cluster if provider else None)
    if (ambiguity := kubeconfigs.ambiguity()) and not existing.runtime_class:
        raise VkError(ambiguity)
    say(f"Checking the name {name} and its namespaces")
    await _refuse_other_owner(consumer, existing.runtime_class)
    before = {**existing.namespaces, **parse_offload(name, old.get("offload", ()))}
    if provider and not options.network:
        await preflight.refuse_dropping_network(provider, {*before.values(), *mapped.values()})
    elif old.get("network") and not options.network:
        preflight.refuse_losing_names(list(map(full_name, await drain.at_stake(admin, name))))
    if options.needs_webhook:
        await preflight.require_rights(admin, webhook.RULES)
    if options.pod_ips:
        await preflight.require_rights(admin, routers.RULES)
    served = _served(mapped, options, provider)
    warnings = await preflight.check_consumer(consumer, mapped, before, served)
    warnings += await preflight.check_exposed(admin, options.expose)
    await consumer.check_namespace()
    if isinstance(provider, SideRelease):
        warnings += await check_provider(provider, options)
    if options.pod_ips and isinstance(provider, GuestSide) and not provider.terms.pod_ips:
        warnings.append(
            "the invitation lacks --pod-ips, so offloaded pods are reached at their IPs but cannot "
            "dial the consumer's pods by theirs. Ask the provider's admin for it"
        )
    if options.volumes:
        await preflight.check_own_storage_classes(admin, name, options)
        newly_named = {local: mapped[local] for local in mapped.keys() - before.keys()}
        await volume_data.refuse_leaving_counterparts(consumer, newly_named)
    if provider:
        warnings += await volume_data.stranded(
            consumer, provider, served if options.volumes else ()
        )
    for warning in warnings:
        say(f"warning: {warning}")
    return before


def _served(
    mapped: Mapping[str, str], options: Options, provider: PeeringSide | None
) -> dynamic.NamespaceSet:
    """Return the provider's namespaces that the peering serves with these options."""
    remote_name = provider.name if provider else None
    return dynamic.NamespaceSet(set(mapped.values()), options.dynamic_namespaces, remote_name)


async def check_provider(provider: SideRelease, options: Options) -> list[str]:
    """Check that the provider's names are free and that pods could run there. Returns warnings."""
    await preflight.check_provider(provider, provider.namespaces)
    await provider.check_namespace()
    if options.pod_ips:
        await preflight.require_rights(provider.api, routers.RULES)
    return await preflight.check_placement(provider.api, options)


async def _refuse_other_owner(consumer: PeeringSide, runtime_class: Json | None) -> None:
    """Refuse a peering that Helm alone has installed, or that a `vk run` is serving."""
    name, owner = consumer.name, annotations_of(runtime_class).get(layout.RELEASE_ANNOTATION)
    if owner and owner != f"{consumer.release_namespace}/{name}":
        raise VkError(
            f"the peering {name} is the Helm release {owner}, which `vk peer` did not make. "
            f"Change it with helm, or remove it first with `vk unpeer {name}`."
        )
    if runtime_class and not owner and (host := await waiting.running_daemon(consumer.api, name)):
        raise VkError(
            f"`vk run {name}` is running on {host}. Stop it and run this again; "
            "its pods keep running meanwhile."
        )


def _settings(name: str, chart: Json) -> changes.Settings:
    """Return what a release's values choose, in the form that `changes.between` compares."""
    if not chart:
        return {}
    options, mapped = Options(**config.from_values(chart)), parse_offload(name, chart["offload"])
    return changes.settings(chart, options, mapped, {"--image": chart.get("image")})
