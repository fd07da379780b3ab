"""Issues, delivers and withdraws join Secrets and credentials, for the commands.

vk/peering/join.py has the protocol. Each function raises VkError.
"""

import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import replace

from vk.errors import VkError
from vk.install import waiting
from vk.install.addresses import ApiEndpoint
from vk.kube import cluster, tokens
from vk.kube.api import Api
from vk.kube.dial import check_url
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, SECRETS, SERVICE_ACCOUNTS, TOKEN_REVIEWS, Json
from vk.peering import join, layout
from vk.peering.join import Join, token_of
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import guest_id
from vk.peering.network import link_secret
from vk.peering.release import OPTIONS_KEY
from vk.peering.remote import Remote

JOIN_WAIT = 60.0  # A running vk learns within 15 s that its credential has been withdrawn.


async def carry(provider: PeeringSide, consumer: PeeringSide, endpoint: ApiEndpoint) -> None:
    """Give vk the provider's address and, unless its credential works, a new join Secret."""
    held = await stored(consumer)
    if held and await _works(provider, held):
        await keep(consumer, held, endpoint)
        return
    issued = await reissue(provider, endpoint, join.LIFETIME)
    await withdraw(provider)
    await deliver(consumer, replace(issued, proxy_url=endpoint.proxy_url or ""))


async def _works(provider: PeeringSide, held: Remote) -> bool:
    """Whether the provider accepts vk's credential. `provider` has an admin's rights."""
    if not (claims := tokens.claims(token_of(held))):
        return False
    # The review alone would trust a withdrawn token for 10 s more.
    name = (join.accepted_name if claims.secret_uid else join.lasting_token_name)(provider.name)
    secret = await provider.api.metadata(SECRETS.at(provider.release_namespace, name))
    if not secret or claims.secret_uid not in (None, secret["metadata"]["uid"]):
        return False
    review = TOKEN_REVIEWS.new({}, spec={"token": token_of(held)})
    status = (await provider.api.create(TOKEN_REVIEWS.at(), review))["status"]
    account = await provider.api.find(_account(provider))
    return bool(account and status.get("user", {}).get("uid") == account["metadata"]["uid"])


def _account(provider: PeeringSide) -> str:
    """Return the API path of vk's ServiceAccount in the provider."""
    return SERVICE_ACCOUNTS.at(provider.release_namespace, provider.deployment)


def join_path(side: PeeringSide) -> str:
    return SECRETS.at(side.release_namespace, layout.join_name(side.name))


async def reissue(
    provider: PeeringSide, to: ApiEndpoint, seconds: int, annotations: Json | None = None
) -> Join:
    """Replace the provider's join Secret, so that no earlier copy of it works."""
    wanted = Join(
        name=provider.name,
        id=provider.consumer_id,
        namespace=provider.release_namespace,
        provider=await cluster.cluster_id(provider.api),
        token="",
        server=to.server,
        ca=(to.ca or b"").decode(),
        tls_name=to.tls_name or "",
    )
    await provider.api.delete(join_path(provider))
    return await join.issue(provider, wanted, seconds, annotations)


async def acceptance(provider: PeeringSide) -> dict[str, str] | None:
    """Return the annotations that say who has accepted the join, or None if nobody has."""
    account = await provider.api.find(_account(provider))
    for name in (join.accepted_name, join.lasting_token_name):
        path = SECRETS.at(provider.release_namespace, name(provider.name))
        if account and (secret := await provider.api.metadata(path)):
            # It outlives a deleted account until the garbage collector has seen that.
            owners = secret["metadata"].get("ownerReferences", ())
            uids = {each["uid"] for each in owners if each["kind"] == "ServiceAccount"}
            return annotations_of(secret) if uids <= {account["metadata"]["uid"]} else None
    return None


async def withdraw(provider: PeeringSide, *, dry_run: bool = False) -> None:
    """Revoke every credential that a consumer has had for this peering, and the link's keys.

    It deletes their Secrets, and replaces their ServiceAccounts with new ones of the same name.
    """
    api, home, link = provider.api, provider.release_namespace, link_secret(provider.name)
    names = (join.lasting_token_name(provider.name), join.accepted_name(provider.name))
    doomed = [SECRETS.at(home, name) for name in (*names, f"{link}-token", link)]
    # The same account would get the same lasting token again, if its Secret were put back.
    paths = (_account(provider), SERVICE_ACCOUNTS.at(home, link))
    accounts = [found for path in paths if (found := await api.find(path))]
    for path in (*doomed, *map(SERVICE_ACCOUNTS.of, accounts)):
        await (try_deleting(api, path) if dry_run else api.delete(path))
    for account in accounts:
        kept = {k: v for k, v in account["metadata"].items() if k in ("labels", "annotations")}
        new = account | {"metadata": kept | {"name": account["metadata"]["name"]}}
        try:
            await api.create(
                SERVICE_ACCOUNTS.at(home), new, params={"dryRun": "All"} if dry_run else None
            )
        except ApiError as error:
            if error.reason != "AlreadyExists":  # That answer comes after admission.
                raise


async def try_deleting(api: Api, path: str) -> None:
    """Raise ApiError if the cluster would refuse to delete the object."""
    if await api.metadata(path):
        await api.read("DELETE", path, {"dryRun": ["All"]})


async def deliver(consumer: PeeringSide, offer: Join) -> None:
    """Write the consumer's join Secret."""
    secret = consumer.secret(layout.join_name(consumer.name)) | {"data": offer.data()}
    await consumer.api.delete(SECRETS.of(secret))  # A copy made by hand may have further keys.
    await consumer.api.apply(SECRETS.of(secret), secret)


async def keep(consumer: PeeringSide, held: Remote, at: ApiEndpoint) -> None:
    """Update the provider's address in vk's working credential, and delete an unused join."""
    if endpoint_of(held) != at:
        moved = replace(
            held.access, server=at.server, ca=at.ca, tls_name=at.tls_name, proxy_url=at.proxy_url
        )
        await join.store_credential(consumer, replace(held, access=moved))
    if await _unused_join(consumer):
        await consumer.api.delete(join_path(consumer))


async def wait(consumer: PeeringSide) -> None:
    """Wait until vk has used the join Secret that a command has just given it, if any."""
    if await waiting.until_none(lambda: _unused_join(consumer), JOIN_WAIT):
        raise VkError(f"vk has not joined the provider. `vk status {consumer.name}` says why.")


async def _unused_join(consumer: PeeringSide) -> list[Join]:
    """Return a list with the consumer's join if it is newer than vk's credential, or else []."""
    secret, held = await consumer.api.find(join_path(consumer)), await stored(consumer)
    try:
        offer = join.read_join(secret or {})
    except VkError:
        return []
    is_used = held and join.issued_at(token_of(held)) >= join.issued_at(offer.token)
    return [] if is_used else [offer]


async def stored(consumer: PeeringSide) -> Remote | None:
    """Return vk's credential for the provider, with the address that vk uses, if it has one."""
    home, api = consumer.release_namespace, consumer.api
    secret = await api.find(SECRETS.at(home, join.credential_name(consumer.name)))
    held = join.read_credential(secret, consumer.name, consumer.consumer_id)
    if held and (claims := tokens.claims(token_of(held))):
        # An earlier vk stored no name or id. A guest's follow from its account.
        guest = claims.account.removeprefix("vk-")
        if held.namespace == layout.provider_release_namespace(guest, guest_id(guest)):
            held = replace(held, name=guest, id=guest_id(guest))
    options = await api.find(CONFIG_MAPS.at(home, layout.options_name(consumer.name)))
    with contextlib.suppress(VkError, ValueError, LookupError, TypeError):
        if held and (server := json.loads((options or {})["data"][OPTIONS_KEY])["remoteServer"]):
            held.access.server = check_url(server, "remoteServer")
    return held


def endpoint_of(held: Remote) -> ApiEndpoint:
    access = held.access
    return ApiEndpoint(access.server, access.ca, access.tls_name, access.proxy_url)


async def stored_endpoint(consumer: PeeringSide) -> ApiEndpoint | None:
    """Return the address at which vk reaches the provider, if it has a credential."""
    held = await stored(consumer)
    return endpoint_of(held) if held else None


@contextlib.asynccontextmanager
async def connect(consumer: PeeringSide) -> AsyncIterator[PeeringSide]:
    """Yield the provider's side of the peering, reached with vk's own credential."""
    if not (held := await stored(consumer)):
        raise VkError(f"the consumer holds no credential for the provider of {consumer.name}.")
    async with Api(held.access) as api:
        await cluster.version(api, cluster.REACH_TIMEOUT)
        yield PeeringSide(api, held.name, held.id, home=held.namespace)


async def leave(provider: PeeringSide) -> None:
    """Delete vk's account in the provider, so that no copy of its token works any more."""
    await provider.api.delete(_account(provider))
