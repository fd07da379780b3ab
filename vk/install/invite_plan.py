"""Checks a `vk invite` against the provider, and works out the terms. It changes nothing."""

import contextlib
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from vk.agent.rules import ENFORCE, SAFE_LEVELS
from vk.errors import VkError, listed
from vk.install import (
    addresses,
    changes,
    guest_quota,
    guest_terms,
    guest_usage,
    guests,
    join_request,
    namespaces,
    preflight,
    release,
    revoke,
    sweep,
    values,
)
from vk.install.addresses import ApiEndpoint
from vk.install.helm import Helm
from vk.install.plan import check_provider
from vk.install.release import Say, SideRelease, Target
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.permissions import rule
from vk.kube.resources import NAMESPACES, NODES, QUOTAS, STORAGE_CLASSES, Json
from vk.kube.status import deleting
from vk.link.pairing import Offer
from vk.peering import config
from vk.peering.config import Options
from vk.peering.dynamic import COUNTERPART_LABEL
from vk.peering.layout import full_name, labels_of
from vk.peering.names import guest_id, parse_offload

# What the admin needs beyond the rights to install a release.
_RULES = [
    rule("create", "serviceaccounts/token"),
    rule("get list", "resourcequotas"),
    rule("get list", "networkpolicies", "networking.k8s.io"),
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
    output: Path | None = None
    asked: join_request.Request | None = None  # From a consumer that this provider is to dial.


@dataclass(frozen=True)
class InvitePlan:
    request: InviteRequest
    provider: SideRelease
    endpoint: ApiEndpoint | None  # None if this provider dials.
    offer: Offer | None  # For its agent to accept.
    target: Target
    changes: list[changes.Change]
    earlier_namespaces: Collection[str]
    writable: list[Json]  # The shared claims to relabel as read-write.


@contextlib.asynccontextmanager
async def planned(
    request: InviteRequest, access: ClusterAccess, say: Say
) -> AsyncIterator[InvitePlan]:
    """Yield what `vk invite` would change. Raises VkError if the provider cannot take it."""
    guest, options = request.guest, request.options
    mapped, from_files = parse_offload(guest, request.offload), values.read(request.files)
    options_set = (config.DECLARED[name] for name in config.from_values(from_files))
    if path := next((each.path for each in options_set if not each.run_only), None):
        raise VkError(
            f"--values sets {path}, which is for a flag or the guest to set. Take it out."
        )
    async with Api(access) as api:
        say("Checking helm and the provider")
        helm = await Helm.find()
        provider = await release.connect(helm, api, guest, guest_id(guest), mapped, _RULES)
        old = await provider.installed_values()
        dials, offer = _dials(request, old), request.asked.offer if request.asked else None
        if offer and not await join_request.is_new(provider, offer, reissue=request.reissue):
            offer = None
        warnings = await check_provider(provider, options)
        if request.asked:
            warnings += join_request.not_granted(request.asked, mapped, options)
        existing = await _existing_namespaces(provider, warnings)
        before = parse_offload(guest, old.get("offload", ())).values()
        await refuse_stranded(provider, before, options)
        if not options.network:
            await preflight.refuse_dropping_network(provider, before)
        if options.pod_security == "privileged":
            warnings.append("under `privileged`, the guest's pods can take over the nodes")
        earlier = old.get("invitation", {})
        terms, writable = await _terms(request, provider, earlier, existing, warnings)
        chosen = from_files | {
            "image": request.image
            or from_files.get("image")
            or release.default_image(old.get("image"), reuse=False),
            "network": options.network,
            "volumes": options.volumes,
            **({"podIps": True} if options.pod_ips else {}),
            "invitation": terms,
            **config.to_values(
                {
                    "pod_security": options.pod_security,
                    "dynamic_namespaces": options.dynamic_namespaces or None,
                }
            ),
            **({"dialFrom": "provider"} if dials else {}),
        }
        target = provider.target(chosen, old)
        await target.manifests()  # Fails now if the values do not fit the schema.
        given = request.remote_server
        endpoint = (
            None if dials else await addresses.for_other_cluster(api, given, "--remote-server")
        )
        for warning in warnings:
            say(f"warning: {warning}")
        level = old.get("podSecurity") or await namespaces.stored_level(provider)
        difference = changes.between(
            settings(guest, old, level), settings(guest, target.values, options.pod_security)
        )
        difference += [changes.relabelling(full_name(claim)) for claim in writable]
        yield InvitePlan(request, provider, endpoint, offer, target, difference, before, writable)


def _dials(request: InviteRequest, old: Json) -> bool:
    """Whether this provider dials the guest. Raises VkError if the flags do not fit that."""
    guest, dials = request.guest, old.get("dialFrom") == "provider" if old else bool(request.asked)
    if dials and (request.output or request.remote_server):
        raise VkError(f"this provider dials {guest}, so leave out --output and --remote-server.")
    if dials and request.reissue and not request.asked:
        raise VkError(f"--reissue needs a new --request from {guest}.")
    if not dials and request.asked:
        raise VkError(
            f"the guest {guest} has an invitation, and dials this provider. Choose another name, "
            f"or end that first with `vk revoke {guest}`."
        )
    if not dials and not request.output:
        raise VkError("give --output FILE for the invitation, or the guest's file with --request.")
    return dials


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
        """Collect one namespace's pods and claims, and the quota limits that must be higher."""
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
    flags["--image"] = chart.get("image")
    options = msgspec.structs.replace(Options(**config.from_values(chart)), pod_security=level)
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
    """Return the mapped namespaces that vk did not make. Raises VkError if one is unsafe."""
    existing = []
    for name, found in (await preflight.check_provider(provider, provider.namespaces)).items():
        if found is None or deleting(found):
            continue
        if not provider.owns(found) and labels_of(found).get(ENFORCE) not in SAFE_LEVELS:
            raise VkError(
                f"the provider's namespace {name} exists, and would let the guest's pods take over "
                f"a node. Choose another with --offload NS=REMOTE, or give it the label "
                f"{ENFORCE}=baseline."
            )
        if not await guests.is_dedicated(provider, name):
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


async def refuse_stranded(provider: SideRelease, before: Collection[str], options: Options) -> None:
    """Raise VkError if the guest has work in a namespace that the new terms leave out."""
    selector = f"{provider.selector},{COUNTERPART_LABEL}"
    labelled = [] if options.dynamic_namespaces else await provider.items(NAMESPACES, selector)
    dropped = sorted({*before, *map(full_name, labelled)} - set(provider.namespaces.values()))
    if pods := revoke.at_stake(await guests.workloads(provider, dropped)):
        raise VkError(
            f"the guest has {listed(pods)} in a namespace that this invitation leaves out. "
            "Give its --offload or --dynamic-namespaces again, or have the guest delete those "
            "pods first."
        )
