"""`vk invite`: the provider's half of a peering, for a consumer that somebody else runs.

Whatever can fail is done before anything that cannot be undone, so a failure leaves the guest as
it was.
"""

import contextlib
import functools
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vk.daemon import grants
from vk.errors import VkError, listed
from vk.inputs.files import in_units
from vk.install import (
    addresses,
    changes,
    guest_accounts,
    guest_quota,
    guest_terms,
    guest_usage,
    guests,
    image,
    network,
    preflight,
    revoke,
    rollback,
    sweep,
    values,
    waiting,
)
from vk.install import provider as provider_half
from vk.install.addresses import ApiEndpoint
from vk.install.helm import Helm
from vk.install.invitation import Invitation
from vk.install.plan import DEPLOYMENT_RULES, Say
from vk.install.pod_security import ENFORCE
from vk.install.release import SideRelease
from vk.kube import parallel, permissions
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.resources import CLAIMS, NODES, QUOTAS, STORAGE_CLASSES, Json
from vk.kube.status import deleting
from vk.peering import config
from vk.peering.config import Options
from vk.peering.layout import full_name, labels_of
from vk.peering.names import Peering, guest_id, parse_offload
from vk.reflect.volumes.objects import READ_ONLY, READ_WRITE, SHARED

# Each namespace's policy names all the others, and with 1,000 Helm could not store the release.
MAX_NAMESPACES = 500
# Helm stores a release gzipped and in base64, with its chart, in a Secret of at most 1 MiB.
MAX_PACKED_MANIFESTS = 640 << 10
QUOTA_WAIT = 60.0  # Kubernetes looks for new kinds to count every 30 s.
_SAFE_LEVELS = ("baseline", "restricted")
_MANAGE = "get list create update patch delete"
_RULES = [
    grants.rule("create", "serviceaccounts/token"),
    grants.rule(_MANAGE, "configmaps resourcequotas limitranges"),
    grants.rule(_MANAGE, "networkpolicies", "networking.k8s.io"),
    grants.rule(_MANAGE, "roles rolebindings", "rbac.authorization.k8s.io"),
    grants.rule(
        _MANAGE,
        "validatingadmissionpolicies validatingadmissionpolicybindings",
        "admissionregistration.k8s.io",
    ),
]


@dataclass(frozen=True, kw_only=True)
class InviteRequest:
    guest: str
    offload: Sequence[str]
    quota: Mapping[str, str]
    allow: Json
    deny_egress: Sequence[str]
    options: Options
    lifetime: int  # Seconds in which it can be accepted.
    reissue: bool
    remote_server: str | None
    image: str | None
    files: Sequence[Path]


@dataclass(frozen=True)
class InvitePlan:
    request: InviteRequest
    provider: SideRelease
    endpoint: ApiEndpoint
    values: Json
    changes: list[changes.Change]
    earlier_namespaces: Collection[str]
    writable: list[Json]  # The shared claims to relabel as read-write.


@contextlib.asynccontextmanager
async def planned(
    request: InviteRequest, access: ClusterAccess, say: Say
) -> AsyncIterator[InvitePlan]:
    """Check everything, and yield a plan to `apply`. Raises VkError."""
    guest, options = request.guest, request.options
    mapped, from_files = parse_offload(guest, request.offload), values.read(request.files)
    if len(mapped) > MAX_NAMESPACES:
        raise VkError(
            f"--offload names {len(mapped)} namespaces, and a guest may have {MAX_NAMESPACES}. "
            "Divide them between several guests."
        )
    options_set = (config.DECLARED[name] for name in config.from_values(from_files))
    if path := next((each.path for each in options_set if not each.run_only), None):
        raise VkError(
            f"--values sets {path}, which is for a flag or the guest to set. Take it out."
        )
    async with Api(access) as api:
        say("Checking helm and the provider")
        peering = Peering(guest, guest_id(guest), mapped)
        provider = await provider_half.connect(await Helm.find(), api, peering)
        await permissions.require(api, [*_RULES, *(DEPLOYMENT_RULES if options.network else ())])
        old = await provider.installed_values()
        warnings = await provider_half.check(provider, options)
        existing = await _existing_namespaces(provider, warnings)
        before = parse_offload(guest, old.get("offload", ())).values()
        await _refuse_stranded(provider, before)
        if not options.network:
            await network.refuse_turning_off(provider, before)
        if options.pod_security == "privileged":
            warnings.append("under `privileged`, the guest's pods can take over the nodes")
        earlier = old.get("invitation", {})
        terms, writable = await _terms(request, provider, earlier, existing, warnings)
        chosen = from_files | {
            "image": request.image
            or from_files.get("image")
            or image.default(old.get("image"), image.published(), reuse=False),
            "network": options.network,
            "volumes": options.volumes,
            "invitation": terms,
        }
        check_storable(await provider.manifests(chosen))  # Helm also checks the values' schema.
        endpoint = await addresses.for_other_cluster(api, request.remote_server, "--remote-server")
        for warning in warnings:
            say(f"warning: {warning}")
        level = await provider_half.chosen_level(provider)
        difference = changes.between(
            settings(guest, old, level),
            settings(guest, provider.complete(chosen), options.pod_security),
        )
        difference += [changes.relabelling(full_name(claim)) for claim in writable]
        yield InvitePlan(request, provider, endpoint, chosen, difference, before, writable)


def check_storable(manifests: str) -> None:
    """Raise VkError if Helm could not store a release with these manifests."""
    if len(zlib.compress(manifests.encode())) > MAX_PACKED_MANIFESTS:
        raise VkError(
            "the policies of so many namespaces are more than Helm can store: "
            f"{in_units(MAX_PACKED_MANIFESTS)} when compressed. Divide the namespaces between "
            "several guests."
        )


async def _terms(
    request: InviteRequest,
    provider: SideRelease,
    earlier: Json,
    existing: list[str],
    warnings: list[str],
) -> tuple[Json, list[Json]]:
    """Return the values under `invitation`, and the claims that an upgrade must keep writable."""
    api, quota = provider.api, guest_quota.with_implied(request.quota)
    nodes, classes = await api.items(NODES.at()), await api.items(STORAGE_CLASSES.at())
    kinds = await guest_usage.countable(api, quota)
    offered = {name for node in nodes for name in node["status"].get("capacity") or ()}
    warnings += guest_quota.check_names(quota, kinds, set(map(full_name, classes)), offered)
    higher: dict[str, dict[str, str]] = {}
    pods: list[Json] = []
    providers_pods: list[Json] = []
    claims: list[Json] = []

    async def examine(namespace: str) -> None:
        held = await guest_usage.contents(api, namespace, quota, kinds)
        present = await api.find(QUOTAS.at(namespace, provider.deployment)) or {"spec": {}}
        higher[namespace] = guest_quota.raised(quota, held, present["spec"].get("hard") or {})
        for pod in held.pods:
            is_guests = namespace not in existing or provider.owns(pod)
            (pods if is_guests else providers_pods).append(pod)
        claims.extend(held.claims)

    await parallel.each(examine, provider.namespaces.values())
    allow = guest_terms.with_ceilings(request.allow, pods, earlier.get("allow", {}), providers_pods)
    terms: Json = {
        "enabled": True,
        "providerId": provider.cluster.uid,
        "quota": quota,
        "namespaceQuota": {name: limits for name, limits in sorted(higher.items()) if limits},
        "existingNamespaces": existing,
        "allow": allow,
        "denyEgress": list(request.deny_egress),
        "provider": await guest_usage.provider_values(
            api, nodes, classes, earlier.get("provider", {})
        ),
    }
    warnings += guest_terms.lacking(terms, pods, claims)
    usable = terms["provider"]["defaultStorageClasses"] or "storageClasses" in request.allow
    if request.options.volumes and not usable:
        warnings.append("the provider has no default StorageClass. Add --allow storage-class=NAME")
    writable = []
    if earlier and not _has_limits(earlier):  # Until this run, vk/shared=true allowed writing.
        writable = guest_terms.written_to(claims, pods)
        warnings += guest_terms.shared_claim_warnings(claims, writable)
    return terms, writable


def _has_limits(terms: Json) -> bool:
    """False for the terms of a release from before guests had default limits."""
    return "allow" in terms


def settings(guest: str, chart: Json, level: str | None) -> changes.Settings:
    """Return the terms in the chart's values, as `vk invite` prints them when they change."""
    terms = chart.get("invitation", {})
    quota = {**(guest_quota.defaults() if _has_limits(terms) else {}), **terms.get("quota", {})}
    flags = {f"--quota={name}": amount for name, amount in quota.items()}
    flags["--image"] = chart.get("image") if chart.get("network") else None
    options = Options(**config.from_values(chart), pod_security=level)
    shown = guest_terms.as_flags(terms.get("allow", {}))
    shown |= {f"deny {each}": f"--deny-egress={each}" for each in terms.get("denyEgress", ())}
    for namespace, limits in terms.get("namespaceQuota", {}).items():
        for name, amount in limits.items():
            shown[f"{namespace} {name}"] = f"{name}={amount} in {namespace}, to cover what it uses"
    if _has_limits(terms) and chart.get("network"):
        for name, amount in guest_quota.defaults("release").items():
            shown[f"gateway's {name}"] = f"{name}={amount} in the gateway's namespace"
    if _has_limits(terms):
        shown["egress"] = "a policy: its pods reach only each other, DNS, its API and the internet"
        shown["admission"] = (
            "a policy: no taint, class, network volume or free volume, unless allowed"
        )
    mapped = parse_offload(guest, chart.get("offload", ()))
    others = {key: (text, text) for key, text in shown.items()}
    return {**changes.settings(chart, options, mapped, flags), **others}


async def _existing_namespaces(provider: SideRelease, warnings: list[str]) -> list[str]:
    """Return the mapped namespaces that are the provider's own. Each must be fit for a guest."""
    existing = []
    for name, found in (await preflight.check_provider(provider, provider.namespaces)).items():
        if found is None or deleting(found):
            continue
        if not provider.owns(found) and labels_of(found).get(ENFORCE) not in _SAFE_LEVELS:
            raise VkError(
                f"the provider's namespace {name} exists, and would let the guest's pods take over "
                f"a node. Choose another with --offload NS=REMOTE, or give it the label "
                f"{ENFORCE}=baseline."
            )
        if not await guests.is_all_its_own(provider, name):
            existing.append(name)
            warnings.append(
                f"in the existing namespace {name}, the guest can read every Secret and "
                "log, and its quota binds your own pods too"
            )
        for policy in await provider.api.items(sweep.POLICIES.at(name)):
            if "Egress" in policy["spec"].get("policyTypes", ()) and not provider.owns(policy):
                warnings.append(
                    f"policies add up, so {full_name(policy)} cannot close what vk's opens. "
                    "Use --deny-egress for that"
                )
    return existing


async def _refuse_stranded(provider: SideRelease, before: Collection[str]) -> None:
    """Raise VkError if the guest has work in a namespace that the new terms leave out."""
    dropped = sorted(set(before) - set(provider.namespaces.values()))
    if pods := revoke.at_stake(await guests.workloads(provider, dropped)):
        raise VkError(
            f"the guest has {listed(pods)} in a namespace that this invitation leaves out. "
            "Give its --offload again, or have the guest delete those pods first."
        )


async def apply(
    plan: InvitePlan, write: Callable[[Invitation], None], say: Say
) -> tuple[Invitation, bool]:
    """Set the terms, and `write` the invitation. Raises VkError, and then leaves all as it was.

    Returns the invitation, and whether the guest had accepted an earlier one.
    """
    provider, request, options = plan.provider, plan.request, plan.request.options
    async with rollback.on_failure(provider) as undo:
        if options.network:
            await image.try_out([provider], plan.values, say)
        say(f"Preparing namespaces: {listed(provider.namespaces.values())}")
        await provider_half.create_namespaces(provider, options.pod_security)
        for claim in plan.writable:
            await _label(provider.api, claim, READ_WRITE)
            undo.append(functools.partial(_label, provider.api, claim, READ_ONLY))
        outdated = await guest_accounts.keep_from_helm(provider, network=options.network)
        made, accepted = await guest_accounts.issue(
            provider, plan.endpoint, request.lifetime, undo, again=request.reissue
        )
        if not accepted:
            await guest_accounts.rehearse_renewal(provider, network=options.network)
        say("Granting rights, and setting limits")
        await provider.install(plan.values)
        # The guest could start a pod there until Helm took its rights away.
        await _refuse_stranded(provider, plan.earlier_namespaces)
        await _wait_for_quotas(provider)
        if options.network:
            say("Starting the gateway")
            await network.wait_for_gateway(provider)
        write(made)
        if not accepted:
            await guest_accounts.renew(provider, network=options.network)
    for note in await _tidy(provider, outdated):
        say(note)
    return made, accepted


async def _label(api: Api, claim: Json, access: str) -> None:
    metadata = {"uid": claim["metadata"]["uid"], "labels": {SHARED: access}}
    await api.patch(CLAIMS.of(claim), {"metadata": metadata})


async def _wait_for_quotas(provider: SideRelease) -> None:
    """Wait until each quota is in force, which is once Kubernetes has counted what it limits."""

    async def uncounted() -> list[str]:
        return [
            full_name(quota)
            for quota in await sweep.find(provider, QUOTAS)
            if (status := quota.get("status") or {}).get("hard") != quota["spec"].get("hard")
            or status.get("hard", {}).keys() - status.get("used", {}).keys()
        ]

    if left := await waiting.until_none(uncounted, QUOTA_WAIT):
        raise VkError(
            f"the provider has not counted what the quota {left[0]} limits. "
            "Check --quota, and that its controller-manager runs."
        )


async def _tidy(provider: SideRelease, outdated: list[str]) -> list[str]:
    """Delete what the new terms have no use for. They hold already, so this only returns notes."""
    try:
        await parallel.each(provider.api.delete, outdated)
        keep = {provider.release_namespace, *provider.namespaces.values()}
        return await sweep.unmapped(provider, keep)
    except VkError as error:
        return [f"warning: not all of the earlier terms is removed, so run this again: {error}"]
