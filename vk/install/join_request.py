"""Carries vk's offer to a private provider: straight from the consumer, or in a request file.

The file's fields are stored, so none of them may change.
"""

import contextlib
import shlex
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

import msgspec

from vk.agent.link import refusal
from vk.diagnose import conditions
from vk.errors import VkError
from vk.inputs.limits import MAX_NAMESPACES
from vk.install import addresses, handout, waiting
from vk.install.plan import Plan
from vk.kube.api import Api
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import SECRETS, TOKEN_REVIEWS, Json
from vk.link import pairing
from vk.link.keys import Trust
from vk.link.pairing import Label, Offer
from vk.peering import layout, remedies
from vk.peering.conditions import Condition, Type
from vk.peering.config import Options
from vk.peering.join import accepted_name, credential_name, lasting_token_name
from vk.peering.layout import PeeringSide

FILE = handout.Kind(
    name="VkRequest",
    noun="request",
    formats=(1,),
    writer="`vk peer --request`",
    sender="the consumer's admin",
)
OFFER_WAIT = 90.0  # vk's leader makes the offer, and an old Lease may first have to expire.


class Request(msgspec.Struct, frozen=True):
    """A request file: the offer, and the terms that the consumer would like, which bind nobody."""

    expires: str
    offer: Offer
    namespaces: list[Label]
    network: bool
    volumes: bool
    dynamic_namespaces: Annotated[int, msgspec.Meta(ge=0, le=MAX_NAMESPACES)] = 0
    pod_ips: bool = False


def read(path: Path) -> Request:
    """Return the request in a file. Raises VkError, which never shows its token or key."""
    request = handout.read(FILE, path, Request)
    try:
        Trust(request.offer.keys)
    except VkError:
        raise VkError(f"the request {path} has unusable keys. Ask for a new one.") from None
    return request


def writing(path: Path) -> contextlib.AbstractContextManager[Callable[[Request], None]]:
    """Return a context that yields a function to write the request file."""
    return handout.writing(FILE, path, "--request")


async def _secret(side: PeeringSide, name: str) -> Json | None:
    """Read a Secret in the release's namespace, or return None if it is absent."""
    return await side.api.find(SECRETS.at(side.release_namespace, name))


async def _delete(side: PeeringSide, *names: str) -> None:
    for name in names:
        await side.api.delete(SECRETS.at(side.release_namespace, name))


async def is_accepted(consumer: PeeringSide) -> bool:
    """True if a provider's agent has joined vk."""
    return await _secret(consumer, accepted_name(consumer.name)) is not None


async def accepted_offer(provider: PeeringSide) -> Offer | None:
    """Return the offer that the provider's agent has accepted, with its lasting credential."""
    return pairing.from_secret(await _secret(provider, accepted_name(provider.name)), Offer)


async def fresh_offer(consumer: PeeringSide, server: str) -> Offer:
    """Withdraw vk's offer, if any, and return the one that takes its place. Raises VkError."""
    name, found = layout.join_name(consumer.name), []
    await _delete(consumer, name)

    async def missing() -> list[str]:
        """Add vk's offer for `server` to `found`. With none yet, return the Secret's name."""
        offer = pairing.from_secret(await _secret(consumer, name), Offer)
        found.extend([offer] if offer and offer.server == server else [])
        return [] if found else [name]

    if await waiting.until_none(missing, OFFER_WAIT):
        raise VkError(f"vk has not made the Secret {name}. `vk doctor {consumer.name}` says why.")
    return found[0]


async def deliver(provider: PeeringSide, offer: Offer) -> None:
    """Put the offer in the provider's Secret vk-NAME-join, in place of whatever that held."""
    secret = provider.secret(layout.join_name(provider.name)) | {"data": pairing.to_data(offer)}
    await provider.api.delete(SECRETS.of(secret))
    await provider.api.apply(SECRETS.of(secret), secret)


async def carry(consumer: PeeringSide, provider: PeeringSide, server: str) -> None:
    """Give the agent a new offer from vk, unless the credential that it has still works."""
    joined = await accepted_offer(provider)
    # An API server goes on accepting a token for 10 s after its Secret was deleted.
    if joined and await is_accepted(consumer):
        review = TOKEN_REVIEWS.new({}, spec={"token": joined.token})
        if (await consumer.api.create(TOKEN_REVIEWS.at(), review))["status"].get("authenticated"):
            return
    await _delete(provider, accepted_name(provider.name), lasting_token_name(provider.name))
    await _delete(consumer, accepted_name(consumer.name))
    await deliver(provider, await fresh_offer(consumer, server))


async def make(plan: Plan, write: Callable[[Request], None] | None) -> Condition:
    """Write the request, if there is a file to write. Returns what the peering now waits for."""
    consumer, options, file = plan.consumer, plan.options, plan.flags.request
    again = remedies.peer_again(consumer.name, "--request FILE")
    remedy = f"If it has no request yet, {again} writes one."
    if write and file:
        offer = await fresh_offer(consumer, options.server or "")
        asked = list(consumer.namespaces), options.network, options.volumes
        request = Request(offer.expires, offer, *asked, options.dynamic_namespaces, options.pod_ips)
        write(request)
        remedy = (
            f"Send {file} to its admin, as you would a password. Until {offer.expires}, they can "
            f"run:\n  vk invite GUEST --request {shlex.quote(file.name)} {as_flags(request)}"
        )
    message = f"The peering {consumer.name} is installed, and waits for the provider"
    return Condition(Type.API_LINK, False, "NotJoined", message, remedy)


def as_flags(request: Request) -> str:
    """Return the flags of `vk invite` that grant what the request asks for."""
    switches = ["--network"] * request.network + ["--volumes"] * request.volumes
    switches += ["--pod-ips"] * request.pod_ips
    if request.dynamic_namespaces:
        switches.append(f"--dynamic-namespaces {request.dynamic_namespaces}")
    return " ".join([*(f"--offload {each}" for each in request.namespaces), *switches])


def not_granted(request: Request, mapped: Collection[str], options: Options) -> list[str]:
    """Return a warning if the terms give less than the request asks for."""
    lacking = msgspec.structs.replace(
        request,
        namespaces=[each for each in request.namespaces if each not in mapped],
        network=request.network and not options.network,
        pod_ips=request.pod_ips and not options.pod_ips,
        volumes=request.volumes and not options.volumes,
        dynamic_namespaces=0 if options.dynamic_namespaces else request.dynamic_namespaces,
    )
    return [f"the request also asks for {flags}"] if (flags := as_flags(lacking)) else []


def already_accepted(consumer: PeeringSide) -> str:
    """Return the warning for a --request that comes after a provider has joined."""
    secret = f"{consumer.release_namespace}/{accepted_name(consumer.name)}"
    return (
        "a provider has joined already, so no request is written. To revoke its credential and "
        f"get a new request, delete the Secret {secret} and run this again"
    )


async def discard_in_provider(provider: PeeringSide) -> None:
    """Delete the agent's credential for the consumer, if it has one from when it dialled."""
    for name in (layout.join_name(provider.name), accepted_name(provider.name)):
        if pairing.from_secret(await _secret(provider, name), Offer):
            await _delete(provider, name)


async def discard_other_direction(consumer: PeeringSide, dial_from: str) -> None:
    """Delete the consumer's Secrets that only the other direction uses."""
    if dial_from == "provider":
        await _delete(consumer, credential_name(consumer.name))
    else:
        await _delete(consumer, accepted_name(consumer.name), pairing.offer_name(consumer.name))


async def is_new(provider: PeeringSide, offer: Offer, *, reissue: bool) -> bool:
    """Whether the guest's agent has yet to accept `offer`. Raises VkError if it may not."""
    joined = await accepted_offer(provider)
    if joined and joined.peer_certificate == offer.peer_certificate.strip():
        return False
    await check_open(offer)
    if joined and not reissue:
        raise VkError(
            f"the guest {provider.name} has joined with another request. Choose another name, or "
            "give --reissue to hand its namespaces and volumes to whoever sent this one."
        )
    return True


async def accept(provider: PeeringSide, offer: Offer) -> None:
    """Give the guest's agent the offer, and wait until it has a link. Raises VkError."""
    await _delete(provider, accepted_name(provider.name))
    await deliver(provider, offer)

    async def read_conditions() -> list[Condition]:
        found = await conditions.of_provider(
            provider.api, provider.name, provider.release_namespace
        )
        joined = bool(await accepted_offer(provider))  # The report may be from before.
        late = "the agent has not accepted the request"
        return [*found, Condition(Type.JOIN, joined, "Pending", late, progressing=True)]

    await waiting.for_conditions(read_conditions)


async def check_open(offer: Offer) -> None:
    """Raise VkError if the offer can no longer be accepted.

    If this machine cannot reach the consumer, the agent finds out later.
    """
    if offer.expired or await _is_rejected(offer):
        raise VkError(f"{refusal(offer)}. Ask its admin for a new one.")


async def _is_rejected(offer: Offer) -> bool:
    """True if the consumer answers from here, and rejects the offer's token."""
    try:
        async with Api(offer.route().access) as api:
            await api.read("GET", "/version", timeout=addresses.TRY_TIMEOUT)
    except KubeError as error:
        return isinstance(error, ApiError) and error.status == 401
    return False
