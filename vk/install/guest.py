"""The provider as a guest sees it: through an invitation, and then through the account it gave."""

import contextlib
import dataclasses
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import msgspec

from vk.daemon import grants
from vk.errors import VkError, listed
from vk.install import accounts, invitation, preflight
from vk.install.addresses import ApiEndpoint
from vk.install.invitation import ACCEPTED_AS, ACCEPTED_BY, Invitation, Terms
from vk.kube import cluster, permissions
from vk.kube.api import APPLY, Api
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import ApiError, Unreachable
from vk.kube.permissions import Right
from vk.kube.resources import (
    CONFIG_MAPS,
    ROLE_BINDINGS,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
    Resource,
    seconds,
)
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import guest_id, parse_offload

_ASK = "Ask the provider's admin to run `vk invite` again"


@dataclass(frozen=True)
class GuestSide(PeeringSide):
    """Its name is the guest's. It sees only what a guest may write, in the guest's namespaces."""

    terms: Terms
    endpoint: ApiEndpoint
    cluster: preflight.Cluster
    accepted: bool  # Otherwise `api` has the invitation's token, which can only accept it.
    file: Invitation | None

    async def items(self, resource: Resource, selector: str) -> list[Json]:
        _, rules = grants.provider_rules(guest=True, volumes=self.terms.volumes)
        right = Right("delete", resource.api_version.rpartition("/")[0], resource.plural, "")
        if not self.accepted or not any(permissions.allows(rule, right) for rule in rules):
            return []
        query = {"labelSelector": selector}
        return [
            each
            for namespace in self.terms.namespaces.values()
            for each in await self.api.items(resource.at(namespace), query)
        ]

    async def replicas(self, namespace: str | None) -> list[Json]:
        return []  # A guest's vk runs in the consumer.

    async def leave(self) -> None:
        """Give up the account, so that no copy of its token works any more."""
        await self.api.delete(SERVICE_ACCOUNTS.at(self.release_namespace, self.deployment))


def check(terms: Terms, mapped: dict[str, str], options: Options, run_on: str | None) -> None:
    """Raise VkError unless the invitation allows all that is asked."""
    for local, remote in mapped.items():
        if terms.namespaces.get(local) != remote:
            allowed = listed(map("=".join, terms.namespaces.items()))
            raise VkError(
                f"the invitation allows --offload {allowed}, and no other. "
                f"{_ASK} with --offload {local} added."
            )
    for flag, wanted, given in (
        ("--network", options.network, terms.network),
        ("--volumes", options.volumes, terms.volumes),
    ):
        if wanted and not given:
            raise VkError(f"the invitation does not allow {flag}. {_ASK} with it, or leave it out.")
    providers_own = {
        "--run-on provider": run_on == "provider",
        "--pod-security": options.pod_security,
        "--routed-pod-network": options.routed_pod_network,
    }
    if own := next((flag for flag, given in providers_own.items() if given), None):
        raise VkError(f"{own} needs the provider's admin, so a guest cannot use it. Leave it out.")


@contextlib.asynccontextmanager
async def connect(
    consumer: PeeringSide, guest: str, file: Invitation | None, server: str | None = None
) -> AsyncIterator[GuestSide]:
    """Reach the provider with the `file` while it can be accepted, or else with the stored account.

    The file comes first because an API server trusts a withdrawn token for some seconds more.
    `server` replaces the provider's address. Changes nothing, and raises VkError.
    """
    problem = VkError(
        f"the provider has revoked the invitation of {guest}, or its token is lost. {_ASK} "
        "with --reissue, and give the new file with --invitation."
    )
    offered = None
    if file:
        ca = file.ca.encode() if file.ca else None
        offered = _at(ApiEndpoint(file.server, ca, file.tls_name), server)
        async with Api(_access(offered, file.token)) as api:
            try:
                invited = await _inspect_file(api, offered, file)
            except VkError as error:
                problem = error
            else:
                yield invited
                return
    stored = await accounts.stored(consumer)
    # The stored token never goes to a server that only a file names.
    if stored and offered in (None, endpoint := _at(stored[0], server)):
        async with Api(_access(endpoint, stored[1])) as api:
            if side := await _inspect(api, guest, endpoint, file, accepted=True):
                yield side
                return
    raise problem


async def _inspect_file(api: Api, endpoint: ApiEndpoint, file: Invitation) -> GuestSide:
    """The provider as seen with the file's token. Raises VkError if it cannot be accepted."""
    if seconds(file.expires) < time.time():
        raise VkError(f"the invitation of {file.guest} expired at {file.expires}. {_ASK}.")
    if side := await _inspect(api, file.guest, endpoint, file, accepted=False):
        return side
    raise VkError(
        f"the provider has revoked this invitation of {file.guest}, or has replaced it with a "
        f"newer one. {_ASK}."
    )


def _at(endpoint: ApiEndpoint, server: str | None) -> ApiEndpoint:
    return dataclasses.replace(endpoint, server=server or endpoint.server)


def _access(endpoint: ApiEndpoint, token: str) -> ClusterAccess:
    return ClusterAccess(
        "provider", endpoint.server, Credential(token), endpoint.ca, endpoint.tls_name
    )


async def _inspect(
    api: Api, guest: str, endpoint: ApiEndpoint, file: Invitation | None, *, accepted: bool
) -> GuestSide | None:
    """None if the provider rejects the token."""
    home = PeeringSide(api, guest, guest_id(guest)).release_namespace
    path = CONFIG_MAPS.at(home, invitation.object_name(guest))
    try:
        data = (await api.get(path, timeout=cluster.REACH_TIMEOUT)).get("data") or {}
    except Unreachable as error:
        raise VkError(f"{error}. Check that it is up, or give --remote-server.") from None
    except ApiError as error:
        if error.status == 403 and not accepted:
            raise _used(guest) from None
        if error.status not in (401, 403):
            raise
        return None
    try:
        terms = msgspec.json.decode(data["terms"], type=Terms)
        uid = str(data["provider"])
    except (ValueError, TypeError, LookupError, RecursionError):
        raise VkError(f"the provider's record of the invitation is damaged. {_ASK}.") from None
    parse_offload(guest, map("=".join, terms.namespaces.items()))  # They go into commands.
    version = preflight.check_version("provider", await cluster.version(api))
    facts = terms, endpoint, preflight.Cluster(uid, version)
    return GuestSide(api, guest, guest_id(guest), *facts, accepted, file)


def _used(guest: str) -> VkError:
    return VkError(
        f"the invitation of {guest} has been used already, and it serves one peering, or the "
        "provider has just replaced it with a newer one. If neither was your doing, tell the "
        f"provider's admin, who can run `vk revoke {guest}`."
    )


async def accept(provider: GuestSide, consumer: PeeringSide) -> tuple[GuestSide, str]:
    """Store the guest's lasting token in the consumer. Returns the provider and that kubeconfig."""
    api, home = provider.api, provider.release_namespace
    if provider.accepted:
        token = (await api.access.credentials.get()).token or ""
    else:
        await _create_token(provider, consumer)
        token = await accounts.token(provider, provider.token_secret)
    kubeconfig = accounts.as_kubeconfig(provider.endpoint, token, home)
    await accounts.store(consumer, kubeconfig)
    if provider.file:  # Also after an attempt that was interrupted just here.
        async with Api(_access(provider.endpoint, provider.file.token)) as invited:
            try:
                await invited.delete(ROLE_BINDINGS.at(home, invitation.object_name(provider.name)))
            except ApiError as error:
                if error.status not in (401, 403):
                    raise
    api.access.credentials = Credential(token)
    return dataclasses.replace(provider, accepted=True), kubeconfig


async def _create_token(provider: GuestSide, consumer: PeeringSide) -> None:
    """A second peering's annotations conflict with the first's, so only one can succeed."""
    secret = provider.secret(provider.token_secret)
    secret["type"] = "kubernetes.io/service-account-token"
    secret["metadata"]["annotations"] = {
        "kubernetes.io/service-account.name": provider.deployment,
        ACCEPTED_BY: consumer.consumer_id,
        ACCEPTED_AS: consumer.name,
    }
    manager = {"fieldManager": f"vk-{consumer.name}-{consumer.consumer_id}"}
    try:
        # Somebody who took the token without vk has left no annotations to conflict with.
        found = await provider.api.find(SECRETS.of(secret))
        if found and not annotations_of(secret).items() <= annotations_of(found).items():
            raise _used(provider.name)
        await provider.api.patch(SECRETS.of(secret), secret, APPLY, params=manager)
    except ApiError as error:
        raise _used(provider.name) if error.status in (403, 409) else error from None
