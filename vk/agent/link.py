"""A private provider's link to vk, which leads to this cluster's API server and nowhere else.

The agent accepts the offer in the Secret vk-NAME-join, which it never writes, and keeps the outcome
in vk-NAME-accepted. Every replica runs all of this. vk/link/pairing.py describes the exchange.
"""

import asyncio
import contextlib
import logging
import socket
import sys
import time

import msgspec
from msgspec.structs import asdict, replace

from vk.errors import VkError
from vk.kube import tokens
from vk.kube.backoff import Backoff
from vk.kube.dial import split_url
from vk.kube.resources import SECRETS, Json
from vk.link import Failure, Links, ThroughApi, handshake, pairing
from vk.link.failure import LinkError, cause
from vk.link.keys import Trust
from vk.link.pairing import Grant, Hello, Offer, Ticket, Welcome
from vk.link.relay import Refused, Relay
from vk.link.relay.refusal import UNKNOWN_TARGET
from vk.logs import FaultLog
from vk.peering import layout
from vk.peering.conditions import Condition, Type
from vk.peering.join import ACCEPTED_AS, ACCEPTED_BY, accepted_name
from vk.peering.release import Release
from vk.runtime import serving, sockets

log = logging.getLogger(__name__)

CHECK_INTERVAL = 5.0  # Between looks at the link's state, the ticket's age and the API's address.
LONGEST_RETRY = 15.0
PATIENCE = 45.0  # A link may be down for this long while vk or an API server restarts.
DRAIN_SECONDS = 5.0  # For requests under way. Watches last minutes, and vk opens them again.
_DIALLING = Condition(
    Type.API_LINK, False, "Dialling", "the agent is dialling vk", progressing=True
)


class OwnKey(msgspec.Struct, frozen=True):
    """The agent's lasting key, which is stored before vk hears of it so that replicas agree."""

    certificate: str
    key: str


async def generate_own_key() -> OwnKey:
    """Generate a key in a child process, as the library for that would stay in memory here."""
    code = "import os, vk.link.keys as keys; os.write(1, b'\\0'.join(keys.generate_key()))"
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await child.communicate()
    if child.returncode:
        raise VkError(f"generating a key ended with the status {child.returncode}")
    return OwnKey(*output.decode().split("\0"))


def refusal(offer: Offer) -> str:
    """Say why the consumer no longer takes `offer`."""
    why = f"expired at {offer.expires}" if offer.expired else "has been used, or was withdrawn"
    return f"the consumer's request {why}"


class ApiServer:
    """This cluster's API server, the only target to which the agent connects a stream."""

    def __init__(self, url: str) -> None:
        self._host, self._port = split_url(url)
        self._addresses: list[sockets.Address] = []

    async def look_up(self) -> None:
        """Find the server's IP addresses, as some clusters give it a name. The last ones stay."""
        with contextlib.suppress(OSError):
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            self._addresses = [(str(each[4][0]), self._port) for each in found]

    def resolve(self, target: str, protocol: str, client: str) -> list[sockets.Address]:
        """Return the server's addresses. Raises Refused if vk asks for any other target."""
        if (target, protocol) != (pairing.TARGET, "TCP"):
            raise Refused(UNKNOWN_TARGET)
        return self._addresses


class Link:
    """Joins vk, dials each of its replicas, and relays their connections to the API server."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self._api = release.api
        self._side = layout.PeeringSide(
            release.api,
            release.name,
            release.live.options.consumer_id or "",
            home=release.namespace,
        )
        self._links = Links(socket.gethostname())
        self._api_server = ApiServer(release.api.access.server)
        self._relay = Relay(self._links, resolve=self._api_server.resolve, finish_after_reset=True)
        self._routes: list[ThroughApi] = []
        self._joined: Offer | None = None
        self._up_at = time.monotonic()
        self._changed = asyncio.Event()
        self._faults = FaultLog(log)
        self._join = release.cache(SECRETS, layout.join_name(release.name))
        self._accepted = release.cache(SECRETS, accepted_name(release.name))
        self._join.listen(lambda *_: self._changed.set())
        self._accepted.listen(lambda _, secret: self._load(secret))
        self._links.on_question = self._grant
        self._links.listen(self._changed.set)
        release.live.listen(self._announce_terms)
        release.conditions.set(_DIALLING)

    async def run(self) -> None:
        """Join, keep a link to each of vk's replicas, and renew the ticket, until cancelled."""
        async with asyncio.TaskGroup() as group:
            for part in (self._join, self._accepted, self._relay):
                group.create_task(part.run())
            for cache in (self._join, self._accepted):
                await cache.synced.wait()
            await self._api_server.look_up()
            group.create_task(self._links.dial(lambda: self._routes))
            group.create_task(self._keep_joined())
            while True:
                await asyncio.sleep(CHECK_INTERVAL)
                await self._api_server.look_up()

    async def drain(self) -> None:
        """Tell vk to open new connections through another replica, and let open ones finish."""
        self._links.drain()
        await asyncio.sleep(DRAIN_SECONDS if self._relay.connections else 0)

    async def _grant(self, _: bytes) -> bytes:
        """Answer vk with a token. It is bound to no pod, so it outlives this replica."""
        release, options = self._release, self._release.live.options
        account = release.namespace, self._side.deployment
        token = await tokens.request_unbound(self._api, *account, tokens.MIN_SECONDS)
        grant = Grant(
            name=release.name,
            id=self._side.consumer_id,
            namespace=release.namespace,
            ca=pairing.own_ca(),
            tls_name=split_url(self._api.access.server)[0],
            token=token,
            namespaces=release.live.namespaces if options.invitation.enabled else None,
        )
        return msgspec.json.encode(grant)

    def _announce_terms(self) -> None:
        """Publish the options' version over the links, so that vk asks for a new grant."""
        self._links.publish(self._release.live.version.encode())  # vk then asks for a new grant.

    def _load(self, accepted: Json | None) -> None:
        """Dial with what vk-NAME-accepted holds. Without it, every link ends."""
        self._joined = joined = pairing.from_secret(accepted, Offer)
        self._routes = [joined.route(self._release.live.options.server)] if joined else []
        try:
            self._links.set_keys(joined.keys if joined else None)
        except VkError:
            self._joined = None
            self._links.set_keys(None)
        self._changed.set()

    async def _keep_joined(self) -> None:
        """Accept a new offer while there is no link, report the link, and renew the token."""
        backoff = Backoff(longest=LONGEST_RETRY)
        while True:
            self._changed.clear()
            offer = pairing.from_secret(next(self._join.values(), None), Offer)
            # A working link is never given up, whatever a rollback puts in the join Secret.
            used = self._joined and self._joined.peer_certificate
            if offer and offer.peer_certificate != used and not self._links.up:
                self._release.conditions.set(await self._try_to_accept(offer))
                await serving.wait_at_most(backoff.next(), self._changed)
                continue
            backoff.reset()
            self._release.conditions.set(self._state())
            await self._renew_if_due()
            await serving.wait_at_most(CHECK_INTERVAL, self._changed)

    async def _try_to_accept(self, offer: Offer) -> Condition:
        """Accept `offer`, and return the condition that describes the outcome."""
        try:
            async with asyncio.timeout(pairing.EXCHANGE_TIMEOUT + handshake.HANDSHAKE_TIMEOUT):
                if await self._accept(offer):
                    self._up_at = time.monotonic()
                    return _DIALLING
        except LinkError as error:
            if error.failure not in (Failure.FORBIDDEN, Failure.WRONG_KEYS):
                return self._down(error.failure, str(error))
        except (VkError, OSError) as error:
            return self._down("CannotJoin", f"the agent cannot join vk: {cause(error)}")
        if self._joined:  # The offer is an old one that was put back, and not why the link is down.
            return self._state()
        remedy = f"Ask for a new one. With Helm alone, copy the Secret {self._join_name} again."
        return Condition(Type.API_LINK, False, "Refused", refusal(offer), remedy)

    async def _accept(self, offer: Offer) -> bool:
        """Trade the one-time key for a lasting one. False if another agent has done that."""
        side, trust = self._side, Trust(offer.keys)
        wire = await handshake.connect(offer.route(self._release.live.options.server), trust)
        with contextlib.closing(wire):
            own, stored = await self._own_key()
            await pairing.send(wire, Hello(own.certificate))
            welcome = await pairing.receive(wire, Welcome)
        if welcome.ticket:
            accepted = side.secret(accepted_name(side.name))
            accepted["data"] = pairing.to_data(
                replace(offer, **asdict(welcome.ticket), **asdict(own))
            )
            accepted["metadata"]["annotations"] = {
                ACCEPTED_BY: welcome.consumer_id,
                ACCEPTED_AS: offer.name,
            }
            self._load(await self._api.apply(SECRETS.of(accepted), accepted))
            await self._api.delete(stored)  # The next join gets a new key.
        return bool(welcome.ticket)

    async def _own_key(self) -> tuple[OwnKey, str]:
        """Return the key that the replicas propose to vk, and the path of its Secret."""
        secret = self._side.secret(pairing.offer_name(self._side.name))
        secret["data"] = pairing.to_data(await generate_own_key())
        if own := pairing.from_secret(await pairing.create_once(self._api, secret), OwnKey):
            return own, SECRETS.of(secret)
        await self._api.delete(SECRETS.of(secret))
        raise VkError(f"the Secret {layout.full_name(secret)} was damaged")

    async def _renew_if_due(self) -> None:
        """Ask vk for a new token for the consumer if it is time to, and store it."""
        joined, secret = self._joined, next(self._accepted.values(), None)
        if not (joined and secret and self._links.up and time.time() > joined.claims.renewal_due):
            return
        try:
            ticket = pairing.decode(await self._links.ask(b"ticket"), Ticket)
            # The version keeps this from touching what another replica has stored since.
            version = {"resourceVersion": secret["metadata"]["resourceVersion"]}
            patch = {"metadata": version, "data": pairing.to_data(ticket)}
            await self._api.patch(SECRETS.of(secret), patch)
            self._faults.clear("the token for the consumer is renewed")
        except VkError as error:
            self._faults.report(f"cannot renew the token for the consumer: {error}")
        await asyncio.sleep(CHECK_INTERVAL)  # Even if the consumer says that it is due again.

    @property
    def _join_name(self) -> str:
        """The join Secret's NAMESPACE/NAME."""
        return f"{self._release.namespace}/{layout.join_name(self._release.name)}"

    def _state(self) -> Condition:
        """Return the condition that describes the link while there is no new offer to accept."""
        if self._links.up:
            self._up_at = time.monotonic()
            return Condition(Type.API_LINK, True)
        if not self._joined:
            problem = "is not the consumer's offer" if len(self._join) else "is missing"
            return Condition(
                Type.API_LINK,
                False,
                "NoJoinSecret",
                f"the agent cannot dial vk, as the Secret {self._join_name} {problem}",
                "Copy the data of the consumer's Secret of that name into it.",
                progressing=not len(self._join),
            )
        if not self._links.failure:
            return _DIALLING
        failure, message = self._links.failure
        if failure in (Failure.FORBIDDEN, Failure.WRONG_KEYS):
            accepted = accepted_name(self._joined.name)
            remedy = f"Delete the consumer's Secret {accepted} if it is there, and join again."
            message = f"the agent's credential has expired or was revoked: {message}"
            return self._down(failure, message, remedy)
        return self._down(failure, message)

    def _down(self, reason: str, message: str, remedy: str = "") -> Condition:
        """Return the condition of a link that is down. At first, it counts as progressing."""
        remedy = remedy or (
            "Check that the provider's pods reach that address. The consumer's admin can give "
            "another with --server."
        )
        is_recent = time.monotonic() - self._up_at < PATIENCE
        return Condition(Type.API_LINK, False, reason, message.rstrip("."), remedy, is_recent)
