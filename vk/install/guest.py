"""Connects a guest's commands to the provider, with an invitation or with vk's own credential."""

import base64
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import msgspec

from vk.errors import VkError, listed
from vk.install import invitation, join, preflight, sweep, waiting
from vk.install.addresses import ApiEndpoint
from vk.install.invitation import Invitation, Terms
from vk.kube import cluster, permissions
from vk.kube.api import APPLY, Api
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import ApiError, Unreachable
from vk.kube.permissions import Right
from vk.kube.resources import CONFIG_MAPS, ROLE_BINDINGS, SECRETS, Json, Resource, seconds
from vk.peering import dynamic, rights
from vk.peering.config import Options
from vk.peering.dynamic import Listing, State
from vk.peering.join import (
    ACCEPTED_AS,
    ACCEPTED_BY,
    Join,
    lasting_token_name,
    spend,
    store_credential,
)
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import Peering, guest_id, parse_offload
from vk.peering.remote import Remote

TOKEN_WAIT = 60.0  # For the provider's controller-manager to fill in a lasting token.
_ASK = "Ask the provider's admin to run `vk invite` again"


@dataclass(frozen=True)
class GuestSide(PeeringSide):
    """The provider's side of a peering, reached with a guest's narrow rights."""

    terms: Terms
    endpoint: ApiEndpoint
    cluster: preflight.Cluster
    accepted: bool  # Otherwise `api` has the invitation's token, which can only accept it.
    file: Invitation | None

    async def items(self, resource: Resource, selector: str) -> list[Json]:
        """List the matching objects in the guest's namespaces, if a guest may delete their kind."""
        rules = rights.provider_rules("mapped", *["volumes"] * self.terms.volumes)
        right = Right("delete", resource.api_version.rpartition("/")[0], resource.plural, "")
        if not self.accepted or not any(permissions.allows(rule, right) for rule in rules):
            return []
        query = {"labelSelector": selector}
        served = [each.name for each in (await self.places()).counterparts if each.ready]
        return [
            each
            for namespace in (*self.terms.namespaces.values(), *served)
            for each in await self._items_in(resource.at(namespace), query, namespace in served)
        ]

    async def _items_in(self, path: str, query: Json, may_go: bool) -> list[Json]:
        """List the objects at `path`. A counterpart `may_go` at any moment, with vk's rights."""
        listing = self.api.items(path, query)
        return await (sweep.if_served(listing) if may_go else listing)

    async def places(self) -> Listing:
        """Read the agent's list of the counterparts of the guest's labelled namespaces."""
        if not self.terms.dynamic_namespaces:
            return Listing()
        path = CONFIG_MAPS.at(self.release_namespace, dynamic.counterparts_name(self.name))
        return dynamic.read(await self.api.find(path)) or Listing()


async def release_counterparts(provider: GuestSide) -> None:
    """Let the agent delete each counterpart once it is empty. vk must have stopped."""
    if provider.accepted and (places := await provider.places()).counterparts:
        released = (
            each if each.is_released else msgspec.structs.replace(each, state=State.UNLABELLED)
            for each in places.counterparts
        )
        home = provider.release_namespace
        peering = Peering(provider.name, provider.consumer_id, {}, remote_namespace=home)
        new = dynamic.requests_config_map(peering, Listing(0, tuple(released)))
        await provider.api.apply(CONFIG_MAPS.of(new), new)


def check(terms: Terms, mapped: dict[str, str], options: Options) -> None:
    """Raise VkError unless the invitation's terms allow these namespaces and options."""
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
        ("--dynamic-namespaces", options.dynamic_namespaces, terms.dynamic_namespaces),
    ):
        if wanted and not given:
            raise VkError(f"the invitation does not allow {flag}. {_ASK} with it, or leave it out.")
    classes = terms.storage_classes
    for each in filter(None, options.remote_storage_class):
        if classes is not None and each not in classes:
            raise VkError(
                f"the invitation does not allow the StorageClass {each}. It allows "
                f"{listed(classes) if classes else 'none'}. {_ASK} with --allow "
                f"storage-class={each} added."
            )
    admins_only = {
        "--dial-from provider": options.dial_from == "provider",
        "--pod-security": options.pod_security,
        "--routed-pod-network": options.routed_pod_network,
    }
    if own := next((flag for flag, given in admins_only.items() if given), None):
        raise VkError(f"{own} needs the provider's admin, so a guest cannot use it. Leave it out.")


@contextlib.asynccontextmanager
async def connect(
    consumer: PeeringSide, guest: str, file: Invitation | None, server: str | None = None
) -> AsyncIterator[GuestSide]:
    """Reach the provider with the `file` while it can be accepted, or else with vk's credential.

    The file comes first because an API server trusts a withdrawn token for some seconds more.
    `server` replaces the provider's address. Changes nothing, and raises VkError.
    """
    problem = VkError(
        f"the provider has revoked the invitation of {guest}, or its credential is lost or has "
        f"expired. {_ASK} with --reissue, and give the new file with --invitation."
    )
    offered = None
    if file:
        offered = ApiEndpoint(server or file.server, _pem(file.ca), file.tls_name)
        async with Api(_access(offered, file.token)) as api:
            try:
                invited = await _read_terms_with_file(api, offered, file)
            except VkError as error:
                problem = error
            else:
                yield invited
                return
    if held := await join.stored(consumer):
        ca = _pem((held.access.ca or b"").decode(errors="replace"))
        access = replace(held.access, server=server or held.access.server, ca=ca)
        endpoint = join.endpoint_of(replace(held, access=access))
        # The stored token never goes to a server that only a file names.
        if offered in (None, endpoint):
            async with Api(access) as api:
                if side := await _read_terms(api, guest, endpoint, file, accepted=True):
                    yield side
                    return
    raise problem


def _pem(ca: str | None) -> bytes | None:
    return (ca or "").strip().encode() or None


def _access(endpoint: ApiEndpoint, token: str) -> ClusterAccess:
    return ClusterAccess(
        "provider", endpoint.server, Credential(token), endpoint.ca, endpoint.tls_name
    )


async def _read_terms_with_file(api: Api, endpoint: ApiEndpoint, file: Invitation) -> GuestSide:
    """Read the terms with the file's token. Raises VkError if it is expired, used or revoked."""
    if seconds(file.expires) < time.time():
        raise VkError(f"the invitation of {file.guest} expired at {file.expires}. {_ASK}.")
    side = await _read_terms(api, file.guest, endpoint, file, accepted=False)
    if side and (not file.status_token or await spend(api, _join(side, file), dry_run=True)):
        return side
    if file.status_token:
        async with Api(_access(endpoint, file.status_token)) as status:
            with contextlib.suppress(ApiError):
                await cluster.version(status, cluster.REACH_TIMEOUT)
                raise _already_used(file.guest)
    raise VkError(
        f"the provider has revoked this invitation of {file.guest}, or has replaced it with a "
        f"newer one. {_ASK}."
    )


async def _read_terms(
    api: Api, guest: str, endpoint: ApiEndpoint, file: Invitation | None, *, accepted: bool
) -> GuestSide | None:
    """Read the terms and the provider's version. Returns None if the provider rejects the token."""
    home = PeeringSide(api, guest, guest_id(guest)).release_namespace
    path = CONFIG_MAPS.at(home, invitation.object_name(guest))
    try:
        data = (await api.get(path, timeout=cluster.REACH_TIMEOUT)).get("data") or {}
    except Unreachable as error:
        raise VkError(f"{error}. Check that it is up, or give --remote-server.") from None
    except ApiError as error:
        if error.status == 403 and not accepted:
            raise _already_used(guest) from None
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


def _already_used(guest: str) -> VkError:
    return VkError(
        f"the invitation of {guest} has been used already, and it serves one peering, or the "
        "provider has just replaced it with a newer one. If neither was your doing, tell the "
        f"provider's admin, who can run `vk revoke {guest}`."
    )


def _join(provider: GuestSide, file: Invitation) -> Join:
    """Build the content of the consumer's join Secret from an invitation. Writes nothing."""
    return Join(
        name=provider.name,
        id=provider.consumer_id,
        namespace=provider.release_namespace,
        provider=provider.cluster.uid,
        token=file.token,
        server=provider.endpoint.server,
        ca=file.ca or "",
        tls_name=file.tls_name or "",
    )


async def accept(provider: GuestSide, consumer: PeeringSide) -> GuestSide:
    """Write the invitation to vk's join Secret or, if vk has joined, update the stored address."""
    if provider.accepted and (held := await join.stored(consumer)):
        await join.keep(consumer, held, provider.endpoint)
    elif provider.file and provider.file.status_token:
        await join.deliver(consumer, _join(provider, provider.file))
    elif provider.file:
        await _accept_format_1(provider, consumer)
        return await signed_in(provider, consumer)
    return provider


async def signed_in(provider: GuestSide, consumer: PeeringSide) -> GuestSide:
    """Switch from the invitation's token to the credential that vk has now."""
    if not (held := await join.stored(consumer)):
        return provider
    provider.api.access.credentials = held.access.credentials
    return replace(provider, accepted=True)


async def _accept_format_1(provider: GuestSide, consumer: PeeringSide) -> None:
    """Create and store a lasting token, which is all that a provider with no agent gives."""
    api, home = provider.api, provider.release_namespace
    secret = provider.secret(lasting_token_name(provider.name))
    secret["type"] = "kubernetes.io/service-account-token"
    secret["metadata"]["annotations"] = {
        "kubernetes.io/service-account.name": provider.deployment,
        ACCEPTED_BY: consumer.consumer_id,
        ACCEPTED_AS: consumer.name,
    }
    # A second peering's annotations conflict with the first's, so only one can succeed.
    manager = {"fieldManager": f"vk-{consumer.name}-{consumer.consumer_id}"}
    try:
        # Somebody who took the token without vk has left no annotations to conflict with.
        found = await api.find(SECRETS.of(secret))
        if found and not annotations_of(secret).items() <= annotations_of(found).items():
            raise _already_used(provider.name)
        await api.patch(SECRETS.of(secret), secret, APPLY, params=manager)
    except ApiError as error:
        raise _already_used(provider.name) if error.status in (403, 409) else error from None
    data: Json = {}

    async def missing() -> set[str]:
        """Read the Secret into `data`, and return {"token"} while the token is not filled in."""
        data.update((await api.get(SECRETS.of(secret))).get("data") or {})
        return {"token"} - data.keys()

    if await waiting.until_none(missing, TOKEN_WAIT):
        raise VkError("the provider has made no token. Ask if its controller-manager runs.")
    access = _access(provider.endpoint, base64.b64decode(data["token"]).decode())
    access.namespace = home
    await store_credential(consumer, Remote(access, provider.name, provider.consumer_id, home))
    await api.delete(ROLE_BINDINGS.at(home, invitation.object_name(provider.name)))
