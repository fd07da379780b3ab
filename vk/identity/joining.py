"""Turns the consumer's join Secret into a credential, or says why that cannot be done."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime

from vk.errors import VkError
from vk.identity import state
from vk.identity.store import SecretStore
from vk.kube import tokens
from vk.kube.api import Api
from vk.kube.credentials import Credential
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import NODES, SECRETS, Json, timestamp
from vk.peering import join, layout, remedies
from vk.peering.conditions import Condition, Type
from vk.peering.join import Join
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import CERTIFICATE_LIFETIME, PROVIDER_ANNOTATION
from vk.peering.release import Release
from vk.peering.remote import Remote


class Refused(Exception):
    """vk cannot get or renew its credential. `condition` says why."""

    def __init__(self, reason: str, message: str, remedy: str, *, waiting: bool = False) -> None:
        self.condition = Condition(Type.CREDENTIAL, False, reason, message, remedy, waiting)


async def accept(
    release: Release,
    consumer: PeeringSide,
    secret: Json | None,
    held: Remote | None,
    store: Callable[[Remote], Awaitable[None]],
) -> None:
    """Use the join Secret, and `store` the credential that it gives. Raises Refused.

    `held` is the credential that has stopped working, if vk had one.
    """
    options, name = release.live.options, consumer.name
    what = f"the Secret {release.namespace}/{layout.join_name(name)}"
    again = how_to_join(name, options.guest)
    if secret is None:
        problem = _why_rejected(held) if held else f"vk has no credential, as {what} is missing"
        raise Refused("Rejected" if held else "NoJoinSecret", problem, again, waiting=not held)
    try:
        offer = join.read_join(secret)
    except VkError as error:
        cause = str(error).partition(". ")[0]
        raise Refused("JoinDamaged", f"{what} cannot be used: {cause}", again) from None
    offer = replace(offer, server=options.remote_server or offer.server)
    address = remedies.add_flags(name, "--remote-server URL", "remoteServer", installed=True)
    if not offer.server:
        raise Refused("NoAddress", f"{what} has no address of the provider", f"{address}.")
    if difference := foreign(offer, held, await _node(release)):
        raise Refused(
            "JoinForeign",
            f"{what} is for {difference} than the one in which the node's pods may be running",
            f"Copy the right one. If that peering is gone for good, run `vk unpeer {name} --force` "
            "and peer again.",
        )
    seconds = min(options.certificate_lifetime, CERTIFICATE_LIFETIME)
    try:
        async with Api(offer.access()) as api:
            if not await join.spend(api, offer, dry_run=True):
                reason, problem = _why_closed(offer, what)
                if held:
                    reason, problem = "Rejected", f"{_why_rejected(held)}, and {problem}"
                raise Refused(reason, problem, again)
            if not (token := await _exchange(api, offer, consumer, seconds)):
                problem = f"{what} has just been used, perhaps by another consumer"
                raise Refused("JoinInUse", problem, again, waiting=True)
            access = replace(offer.access(), credentials=Credential(token))
            await store(Remote(access, offer.name, offer.id, offer.namespace))
            with contextlib.suppress(KubeError):  # Otherwise the agent deletes it.
                await join.spend(api, offer)
    except Unreachable as error:
        raise Refused("Unreachable", str(error), f"Check that it is up. Or: {address}.") from None
    except KubeError as error:
        problem = f"vk cannot join with {what}: {str(error).partition('. ')[0]}"
        raise Refused("JoinFailed", problem, again) from None


async def _exchange(api: Api, offer: Join, consumer: PeeringSide, seconds: int) -> str | None:
    """Record the acceptance, and return vk's own token, or None if it was accepted before."""
    who = {join.ACCEPTED_BY: consumer.consumer_id, join.ACCEPTED_AS: consumer.name}

    async def create(name: str) -> Json | None:
        """Create an empty Secret in the provider. Return None if the name is taken."""
        body = SECRETS.new({"name": name, "annotations": who})
        try:
            return await api.create(SECRETS.at(offer.namespace), body)
        except ApiError as error:
            if error.reason == "AlreadyExists":
                return None
            raise

    name = join.accepted_name(offer.name)
    if not (accepted := await create(name)):
        await create(join.retry_name(offer.name))  # In case this consumer made it.
        return None
    uid = accepted["metadata"]["uid"]
    return await tokens.request(api, offer.namespace, f"vk-{offer.name}", name, uid, seconds)


async def _node(release: Release) -> Json | None:
    """Read the Node with its own certificate, as the pod's account may not."""
    store = SecretStore(release.api, release.namespace, layout.keys_name(release.name))
    access = (await state.wait_for(store, release.name)).access()
    access.server = release.live.options.server or access.server
    async with Api(access) as api:
        return await api.find(NODES.named(release.name))


def foreign(offer: Join, held: Remote | None, node: Json | None) -> str | None:
    """Name the other provider or peering that the join is for, or return None if it is this one."""
    marks, offered = annotations_of(node), f"{offer.name}/{offer.id}"
    if marks.get(PROVIDER_ANNOTATION, offer.provider) != offer.provider:
        return "another provider"
    known_as = f"{held.name}/{held.id}" if held else marks.get(join.KNOWN_AS_ANNOTATION, offered)
    return "another peering of the provider" if known_as != offered else None


def leads_elsewhere(secret: Json | None, held: Remote) -> bool:
    """Whether the join Secret is newer than the credential, and has another address or CA."""
    with contextlib.suppress(VkError):
        offer = join.read_join(secret or {})
        ca = (held.access.ca or b"").strip()
        moved = offer.server not in ("", held.access.server) or offer.ca.encode() != ca
        return moved and join.issued_at(offer.token) > join.issued_at(join.token_of(held))
    return False


def how_to_join(name: str, guest: str | None) -> str:
    """Say how vk gets a new join Secret."""
    if guest:
        return (
            f"Ask the provider's admin to run `vk invite {guest} --reissue`, and give the new file "
            f"to {remedies.peer_again(name, '--invitation FILE')}."
        )
    return (
        f"Run {remedies.peer_again(name)}. With Helm alone, delete the provider's Secret "
        f"{join.accepted_name(name)} if there is one, and copy the data of its "
        f"{layout.join_name(name)}."
    )


def _expired_at(token: str) -> str | None:
    """Return the timestamp at which the token expired, or None if it is not known to have."""
    claims = tokens.claims(token)
    if claims and 0 < claims.expires < time.time():
        return timestamp(datetime.fromtimestamp(claims.expires, UTC))
    return None


def _why_rejected(held: Remote) -> str:
    if moment := _expired_at(join.token_of(held)):
        return f"vk's credential for the provider expired at {moment}"
    return "the provider has revoked vk's credential"


def _why_closed(offer: Join, what: str) -> tuple[str, str]:
    """Return the reason and the message for a join that the provider no longer takes."""
    if moment := _expired_at(offer.token):
        return "JoinExpired", f"{what} expired at {moment}"
    return "JoinUsed", f"{what} has been used already, or the provider has withdrawn it"
