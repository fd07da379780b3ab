"""The last step of `vk invite`: a new file takes the place of the earlier ones."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from vk.install import invitation, join
from vk.install.addresses import ApiEndpoint
from vk.install.invitation import Invitation
from vk.kube import tokens
from vk.kube.resources import ROLE_BINDINGS, SERVICE_ACCOUNTS, timestamp
from vk.peering.join import EXPIRES_ANNOTATION
from vk.peering.layout import PeeringSide, join_name


@dataclass(frozen=True)
class Issued:
    invitation: Invitation
    accepted: bool  # The guest keeps the credentials that it has, and the file opens nothing.


async def rehearse(provider: PeeringSide, lifetime: int, *, reissue: bool) -> str:
    """Try the requests of `issue`, which cannot be undone. Returns when the new file will expire.

    Raises VkError if the provider would refuse one.
    """
    api, home = provider.api, provider.release_namespace
    await join.try_deleting(api, SERVICE_ACCOUNTS.at(home, invitation.object_name(provider.name)))
    trial = SERVICE_ACCOUNTS.new({"generateName": "vk-", "labels": provider.labels})
    await api.create(SERVICE_ACCOUNTS.at(home), trial, params={"dryRun": "All"})
    if reissue or await join.acceptance(provider) is None:
        await join.try_deleting(api, join.join_path(provider))
        await join.withdraw(provider, dry_run=True)
    until = time.time() + lifetime
    granted = tokens.claims(
        await tokens.request_unbound(api, home, join_name(provider.name), lifetime)
    )
    # A cluster may grant less than it is asked for.
    return timestamp(datetime.fromtimestamp(min(until, granted.expires if granted else until), UTC))


async def issue(
    provider: PeeringSide,
    to: ApiEndpoint,
    lifetime: int,
    expires: str,
    write: Callable[[Invitation], None],
    *,
    reissue: bool,
) -> Issued:
    """End the earlier files, and `write` a new one. Raises VkError.

    A guest that has accepted keeps its credentials, unless `reissue` is set.
    """

    async def keeps_credentials() -> bool:
        return not reissue and await join.acceptance(provider) is not None

    token = status_token = await _new_status_token(provider, lifetime)
    if not (accepted := await keeps_credentials()):
        offer = await join.reissue(provider, to, lifetime, {EXPIRES_ANNOTATION: expires})
        if accepted := await keeps_credentials():  # With the earlier file, at the last moment.
            await provider.api.delete(join.join_path(provider))
        else:
            token = offer.token
    ca = to.ca.decode() if to.ca else None
    made = Invitation(provider.name, expires, to.server, ca, to.tls_name, token, status_token)
    write(made)
    if not accepted:
        await join.withdraw(provider)
    return Issued(made, accepted)


async def _new_status_token(provider: PeeringSide, lifetime: int) -> str:
    """Replace the account that has no rights, and return a token of the new one."""
    api, home = provider.api, provider.release_namespace
    name = invitation.object_name(provider.name)
    await api.delete(ROLE_BINDINGS.at(home, name))  # With format 1, it let this account accept.
    await api.delete(SERVICE_ACCOUNTS.at(home, name))
    metadata = {"name": name, "labels": provider.labels}
    await api.create(SERVICE_ACCOUNTS.at(home), SERVICE_ACCOUNTS.new(metadata))
    return await tokens.request_unbound(api, home, name, lifetime)
