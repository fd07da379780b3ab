"""The file that `vk invite` writes, and how a new one takes the place of the earlier ones.

The fields of the file and of the terms are stored, so none may change.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from vk.install import handout, join
from vk.install.addresses import ApiEndpoint
from vk.install.handout import Token
from vk.kube import tokens
from vk.kube.dial import check_url
from vk.kube.resources import ROLE_BINDINGS, SERVICE_ACCOUNTS, timestamp
from vk.kube.tls import check_name
from vk.peering.join import EXPIRES_ANNOTATION
from vk.peering.layout import PeeringSide, join_name
from vk.peering.names import check_guest

KIND = handout.Kind("VkInvitation", "invitation", (1, 2), "`vk invite`", "the provider's admin")


def object_name(guest: str) -> str:
    """Return the name of the ConfigMap with the terms, and of the account of `status_token`."""
    return f"vk-{guest}-invitation"


class Terms(msgspec.Struct, frozen=True):
    """What the provider allows, from that ConfigMap. A later `vk invite` can change it."""

    namespaces: dict[str, str]
    network: bool
    volumes: bool
    storage_classes: list[str] | None = None  # None if the provider does not publish them.
    dynamic_namespaces: int = 0
    pod_ips: bool = False  # Whether the provider runs routers.


class Invitation(msgspec.Struct, frozen=True, rename="camel"):
    guest: str
    expires: str
    server: str
    ca: str | None  # In PEM.
    tls_name: str | None
    token: Token  # That of the join Secret.
    # A token with no rights, which works until the file is replaced or revoked. If only `token` is
    # rejected, the file has been used. Format 1 lacks this, and its provider has no agent.
    status_token: Token | None = None

    def __repr__(self) -> str:
        """Leave out the tokens, which must not reach a log."""
        return f"<Invitation for {self.guest} to {self.server}>"


def read(path: Path) -> Invitation:
    """Return the invitation in a file. Raises VkError, which never shows its token."""
    found = handout.read(KIND, path, Invitation)
    check_guest(found.guest)
    check_url(found.server, f"the server in {path}")
    if found.tls_name:
        check_name(found.tls_name, f"the TLS name in {path}")
    return found


@dataclass(frozen=True)
class Issued:
    invitation: Invitation
    accepted: bool  # The guest keeps the credentials that it has, and the file opens nothing.


async def rehearse(provider: PeeringSide, lifetime: int, *, reissue: bool) -> str:
    """Send the requests of `issue` as dry runs, and return when the new file will expire.

    Raises VkError if the provider would refuse one, since `issue` cannot be undone.
    """
    api, home = provider.api, provider.release_namespace
    await join.try_deleting(api, SERVICE_ACCOUNTS.at(home, object_name(provider.name)))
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
    """Make the earlier files useless, and `write` a new one. Raises VkError.

    A guest that has accepted keeps its credentials, unless `reissue` is set.
    """

    async def keeps_credentials() -> bool:
        """Whether a consumer has accepted the join, and no reissue was asked for."""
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
    name = object_name(provider.name)
    await api.delete(ROLE_BINDINGS.at(home, name))  # With format 1, it let this account accept.
    await api.delete(SERVICE_ACCOUNTS.at(home, name))
    metadata = {"name": name, "labels": provider.labels}
    await api.create(SERVICE_ACCOUNTS.at(home), SERVICE_ACCOUNTS.new(metadata))
    return await tokens.request_unbound(api, home, name, lifetime)
