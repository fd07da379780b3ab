"""`vk invite`: the provider's half of a peering, for a consumer that somebody else runs.

A guest has two accounts. The file holds an expiring token of the first, which may only create the
token Secret of the second, and then deletes its own binding. So no lasting token exists until the
invitation is accepted, and that Secret records who accepted it.
"""

import contextlib
import re
import time
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from vk import config, grants
from vk.config import Options
from vk.errors import VkError, listed
from vk.install import (
    addresses,
    changes,
    guests,
    image,
    invitation,
    network,
    preflight,
    revoke,
    sweep,
    values,
)
from vk.install import provider as provider_half
from vk.install.addresses import ApiEndpoint
from vk.install.helm import Helm
from vk.install.invitation import EXPIRES_ANNOTATION, Invitation
from vk.install.plan import DEPLOYMENT_RULES, Say
from vk.install.pod_security import ENFORCE
from vk.install.release import SideRelease
from vk.kube import permissions
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.resources import (
    ROLE_BINDINGS,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
    seconds,
    timestamp,
)
from vk.kube.status import deleting
from vk.layout import labels_of
from vk.names import Peering, guest_id, parse_offload
from vk.network import link_secret
from vk.node import quantity
from vk.node.placement import QUALIFIED_NAME
from vk.node.quotas import node_resource

MIN_TOKEN_SECONDS = 600  # The least that the TokenRequest API grants.
_RBAC = "rbac.authorization.k8s.io"
_RULES = [
    grants.rule("create", "serviceaccounts/token"),
    grants.rule("get create patch delete", "configmaps resourcequotas limitranges"),
    grants.rule("get create patch delete", "networkpolicies", "networking.k8s.io"),
]
# What a quota can limit without a prefix such as `count/`, besides a node's resources.
_COUNTED = re.compile(
    r"configmaps|secrets|services(\.loadbalancers|\.nodeports)?|persistentvolumeclaims"
    r"|replicationcontrollers|resourcequotas|requests\.storage"
)


@dataclass(frozen=True, kw_only=True)
class InviteRequest:
    guest: str
    offload: Sequence[str]
    quota: Mapping[str, str]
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


def parse_quota(items: Iterable[str]) -> dict[str, str]:
    """A ResourceQuota's limits, from RESOURCE=VALUE items. Raises VkError."""
    hard: dict[str, str] = {}
    for item in items:
        name, _, amount = item.partition("=")
        if "/" in name and not re.match(r"requests\.|count/|.*\.storageclass\.storage\.", name):
            name = f"requests.{name}"  # A quota ignores nvidia.com/gpu without this.
        known = node_resource(name) or _COUNTED.fullmatch(name) or "/" in name
        try:
            quantity.parse(amount)
        except ValueError:
            known = False
        if not known or not re.fullmatch(QUALIFIED_NAME, name):
            raise VkError(
                f"--quota {item!r} does not name a resource of a ResourceQuota and an amount. "
                "Write it like cpu=4, memory=16Gi, pods=20 or nvidia.com/gpu=1."
            )
        if hard.setdefault(name, amount) != amount:
            raise VkError(f"--quota gives {name} both {hard[name]} and {amount}. Keep one.")
    return hard


@contextlib.asynccontextmanager
async def planned(
    request: InviteRequest, access: ClusterAccess, say: Say
) -> AsyncIterator[InvitePlan]:
    """Check everything, and yield a plan to `apply`. Raises VkError."""
    guest, options = request.guest, request.options
    mapped, from_files = parse_offload(guest, request.offload), values.read(request.files)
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
        warnings += await _check_existing(provider)
        before = parse_offload(guest, old.get("offload", ())).values()
        await _refuse_stranded(provider, before)
        if not options.network:
            await network.refuse_turning_off(provider, before)
        if options.pod_security == "privileged":
            warnings.append("under `privileged`, the guest's pods can take over the nodes")
        for warning in warnings:
            say(f"warning: {warning}")
        chosen = from_files | {
            "image": request.image
            or from_files.get("image")
            or image.default(old.get("image"), image.published(), reuse=False),
            "network": options.network,
            "volumes": options.volumes,
            "invitation": {
                "enabled": True,
                "providerId": provider.cluster.uid,
                "quota": dict(request.quota),
            },
        }
        await provider.manifests(chosen)  # Fails now if the values do not fit the chart's schema.
        endpoint = await addresses.for_other_cluster(api, request.remote_server, "--remote-server")
        level = await provider_half.chosen_level(provider)
        difference = changes.between(
            _settings(guest, old, level),
            _settings(guest, provider.complete(chosen), options.pod_security),
        )
        yield InvitePlan(request, provider, endpoint, chosen, difference)


def _settings(guest: str, chart: Json, level: str | None) -> changes.Settings:
    quota = chart.get("invitation", {}).get("quota", {})
    flags = {f"--quota={name}": amount for name, amount in quota.items()}
    flags["--image"] = chart.get("image") if chart.get("network") else None
    options = Options(**config.from_values(chart), pod_security=level)
    return changes.settings(chart, options, parse_offload(guest, chart.get("offload", ())), flags)


async def _check_existing(provider: SideRelease) -> list[str]:
    """vk leaves a namespace that was there before as it is, so that must be fit for a guest."""
    warnings = []
    for name, found in (await preflight.check_provider(provider, provider.namespaces)).items():
        if found is None or deleting(found) or provider.owns(found):
            continue
        if labels_of(found).get(ENFORCE) not in ("baseline", "restricted"):
            raise VkError(
                f"the provider's namespace {name} exists, and would let the guest's pods take over "
                f"a node. Choose another with --offload NS=REMOTE, or give it the label "
                f"{ENFORCE}=baseline."
            )
        warnings.append(
            f"in the existing namespace {name}, the guest can use every Secret, pod and "
            "ServiceAccount, and its quota binds your own pods too"
        )
    return warnings


async def _refuse_stranded(provider: SideRelease, before: Collection[str]) -> None:
    dropped = sorted(set(before) - set(provider.namespaces.values()))
    if pods := revoke.at_stake(await guests.workloads(provider, dropped)):
        raise VkError(
            f"the guest has {listed(pods)} in a namespace that this invitation leaves out. "
            "Give its --offload again, or have the guest delete those pods first."
        )


async def apply(plan: InvitePlan, say: Say) -> tuple[Invitation, bool]:
    """Returns the invitation, and whether the guest had accepted an earlier one. Raises VkError."""
    provider, options = plan.provider, plan.request.options
    if options.network:
        await image.try_out([provider], plan.values, say)
    say(f"Preparing namespaces: {listed(provider.namespaces.values())}")
    await provider_half.create_namespaces(provider, options.pod_security)
    accepted = await _withdraw_earlier(provider, reissue=plan.request.reissue)
    say("Granting rights, and setting quotas")
    await provider.install(plan.values)
    if options.network:
        say("Starting the gateway")
        await network.wait_for_gateway(provider)
    for note in await sweep.unmapped(
        provider, {provider.release_namespace, *provider.namespaces.values()}
    ):
        say(note)
    return await _issue(plan, may_accept=not accepted), accepted


async def _withdraw_earlier(provider: SideRelease, *, reissue: bool) -> bool:
    """Make every earlier file useless. Returns whether one has been accepted."""
    api, home, name = (
        provider.api,
        provider.release_namespace,
        invitation.object_name(provider.name),
    )
    await api.delete(SERVICE_ACCOUNTS.at(home, name))
    await api.delete(ROLE_BINDINGS.at(home, name))
    if not reissue and await api.find(SECRETS.at(home, provider.token_secret)):
        return True
    # Whoever was the guest before must keep nothing. The same account would get the same token.
    link = link_secret(provider.name)
    for secret in (provider.token_secret, link, f"{link}-token"):
        await api.delete(SECRETS.at(home, secret))
    for account in (provider.deployment, link):
        await api.delete(SERVICE_ACCOUNTS.at(home, account))
    return False


async def _issue(plan: InvitePlan, *, may_accept: bool) -> Invitation:
    provider, lifetime, to = plan.provider, plan.request.lifetime, plan.endpoint
    home, name = provider.release_namespace, invitation.object_name(provider.name)
    spec = {"expirationSeconds": max(lifetime, MIN_TOKEN_SECONDS)}
    answer = await provider.api.create(SERVICE_ACCOUNTS.at(home, name, "token"), {"spec": spec})
    # A cluster may grant less than it is asked for.
    until = min(seconds(answer["status"]["expirationTimestamp"]), time.time() + lifetime)
    expires = timestamp(datetime.fromtimestamp(until, UTC))
    if may_accept:
        marks = {"labels": provider.labels, "annotations": {EXPIRES_ANNOTATION: expires}}
        binding = ROLE_BINDINGS.new(
            {"namespace": home, "name": name, **marks},
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "namespace": home, "name": name}],
        )
        await provider.api.create(ROLE_BINDINGS.at(home), binding)
    ca = to.ca.decode() if to.ca else None
    return Invitation(provider.name, expires, to.server, ca, to.tls_name, answer["status"]["token"])
