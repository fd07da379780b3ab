"""The consumer's half of a private provider's join: vk's offer, and the record of its acceptance.

Three Secrets hold the state. vk-NAME-join is copied to the provider. vk-NAME-offer has vk's half of
the one-time keys, and vk-NAME-accepted the lasting keys. Each token is bound to one of the last
two, so deleting that Secret revokes it, and nothing that is put back can revive it.
"""

import asyncio
import contextlib
import dataclasses
import logging

import msgspec

from vk.errors import VkError
from vk.kube import tokens
from vk.kube.backoff import Backoff
from vk.kube.dial import split_url
from vk.kube.resources import SECRETS, Json
from vk.link import Keys, Links, generate_keys, pairing
from vk.link.keys import Trust
from vk.link.pairing import Hello, Offer, Ticket, Welcome
from vk.link.wire import Wire
from vk.peering import layout
from vk.peering.conditions import Type
from vk.peering.join import LIFETIME, accepted_name
from vk.peering.names import CERTIFICATE_LIFETIME
from vk.peering.release import Release
from vk.runtime import serving

log = logging.getLogger(__name__)

CHECK_INTERVAL = 60.0  # How soon an offer is replaced once it has expired.
SHORTEST_INTERVAL = 0.5  # So that vk cannot spin against something that undoes its writes.
# On vk-NAME-offer, which then does not serve again even if vk-NAME-accepted is deleted.
SPENT_ANNOTATION = "vk/spent"


class StoredKeys(msgspec.Struct, frozen=True, rename="camel"):
    """vk's key and the certificate that it pins, in vk-NAME-offer or vk-NAME-accepted."""

    certificate: str
    key: str
    peer_certificate: str


def _trust(secret: Json | None) -> Trust | None:
    """Return the keys in a Secret, or None if it is absent or they are unusable."""
    if stored := pairing.from_secret(secret, StoredKeys):
        with contextlib.suppress(VkError):
            return Trust(Keys(*map(str.encode, msgspec.structs.astuple(stored))))
    return None


def _stored(keys: Keys) -> StoredKeys:
    """Convert the link's keys to the PEM text that a Secret stores."""
    return StoredKeys(*(pem.decode().strip() for pem in dataclasses.astuple(keys)))


class Offers:
    """Loads the link's keys from the Secrets, accepts an agent, and as leader makes offers."""

    def __init__(self, release: Release, consumer_id: str, links: Links) -> None:
        self.one_time: Trust | None = None
        self.accepted = False
        self._release = release
        self._api = release.api
        self._consumer_id = consumer_id
        self._links = links
        self._server = release.live.options.server or ""
        self._changed = asyncio.Event()
        self._join = layout.join_name(release.name)
        self._offer = pairing.offer_name(release.name)
        self._accepted = accepted_name(release.name)
        names = (self._join, self._offer, self._accepted)
        self._caches = {name: release.cache(SECRETS, name) for name in names}
        for cache in self._caches.values():
            cache.listen(lambda *_: self._load_keys())
        links.listen(self._changed.set)

    async def run(self) -> None:
        """Follow the Secrets until cancelled."""
        async with asyncio.TaskGroup() as group:
            for cache in self._caches.values():
                group.create_task(cache.run())

    async def lead(self) -> None:
        """Keep a fresh offer until an agent has accepted one, and then withdraw it."""
        backoff = Backoff(longest=CHECK_INTERVAL / 4)
        while True:
            self._changed.clear()
            try:
                await self._reconcile()
            except VkError as error:
                self._release.conditions.waiting(
                    Type.JOIN, "CannotOffer", f"cannot keep the Secret {self._join}: {error}"
                )
                await backoff.wait()
                continue
            backoff.reset()
            await asyncio.sleep(SHORTEST_INTERVAL)
            await serving.wait_at_most(CHECK_INTERVAL, self._changed)

    async def renew(self, _: bytes) -> bytes:
        """Return a new token for the agent, in answer to its request over the link."""
        accepted = await self._api.get(self._path(self._accepted))
        return msgspec.json.encode(await self._lasting_ticket(accepted))

    async def pair(self, wire: Wire, trust: Trust) -> None:
        """Store the lasting certificate of an agent that holds the one-time key, and answer it."""
        try:
            async with asyncio.timeout(pairing.EXCHANGE_TIMEOUT):
                hello = await pairing.receive(wire, Hello)
                ticket = await self._accept(trust.keys, hello.certificate.encode())
                await pairing.send(wire, Welcome(self._consumer_id, ticket))
        except VkError as error:
            log.warning("cannot accept the provider's agent: %s", error)

    async def _accept(self, offered: Keys, certificate: bytes) -> Ticket | None:
        """Record the agent's certificate and return its ticket, or None if the offer is used.

        The same agent may ask again, as the answer can get lost.
        """
        lasting = Keys(offered.certificate, offered.key, certificate)
        Trust(lasting)  # Raises if the certificate is unusable.
        offer, accepted = await self._find(self._offer), await self._find(self._accepted)
        if not offer or pairing.from_secret(offer, StoredKeys) != _stored(offered):
            return None
        if not accepted and SPENT_ANNOTATION not in layout.annotations_of(offer):
            secret = self._secret(self._accepted, _stored(lasting))
            accepted = await pairing.create_once(self._api, secret)
        if not accepted or pairing.from_secret(accepted, StoredKeys) != _stored(lasting):
            return None
        spent = {"uid": offer["metadata"]["uid"], "annotations": {SPENT_ANNOTATION: "true"}}
        await self._api.patch(SECRETS.of(offer), {"metadata": spent})
        return await self._lasting_ticket(accepted)

    def _load_keys(self) -> None:
        """Read the one-time and lasting keys from the cached Secrets, and use the lasting ones."""
        self.one_time = _trust(next(self._caches[self._offer].values(), None))
        lasting = _trust(next(self._caches[self._accepted].values(), None))
        self._links.set_keys(lasting.keys if lasting else None)
        self.accepted = lasting is not None
        self._changed.set()

    async def _reconcile(self) -> None:
        """Delete an offer that has been accepted, and replace one that can no longer be."""
        # In this order, an offer that reads as spent also shows the acceptance that spent it.
        offer, accepted = await self._find(self._offer), await self._find(self._accepted)
        join = await self._find(self._join)
        if accepted:
            if self._links.up:  # So the agent has stored its answer.
                await self._delete(offer, join)
        elif not self._is_open(offer, pairing.from_secret(join, Offer)):
            await self._delete(offer, join)
            await self._make_offer()
        self._release.conditions.ok(Type.JOIN, "Accepted" if accepted else "Offered")

    def _is_open(self, offer: Json | None, join: Offer | None) -> bool:
        """True if the two Secrets hold halves of one offer, which can still be accepted."""
        keys = pairing.from_secret(offer, StoredKeys)
        if not keys or not join or SPENT_ANNOTATION in layout.annotations_of(offer):
            return False
        is_current = join.server == self._server and not join.expired
        return is_current and join.peer_certificate == keys.certificate

    async def _make_offer(self) -> None:
        """Generate one-time keys, and write vk's offer Secret and the agent's join Secret."""
        own, agents = generate_keys()
        offer = await pairing.create_once(self._api, self._secret(self._offer, _stored(own)))
        join = Offer(
            **msgspec.structs.asdict(await self._ticket(offer, LIFETIME)),
            **msgspec.structs.asdict(_stored(agents)),
            server=self._server,
            namespace=self._release.namespace,
            name=self._release.name,
            tls_name=split_url(self._api.access.server)[0],
        )
        await self._api.apply(self._path(self._join), self._secret(self._join, join))

    async def _lasting_ticket(self, accepted: Json) -> Ticket:
        """Request the token with which an accepted agent dials, bound to the Secret `accepted`."""
        wanted = self._release.live.options.certificate_lifetime
        return await self._ticket(accepted, min(wanted, CERTIFICATE_LIFETIME))

    async def _ticket(self, secret: Json, lifetime: int) -> Ticket:
        """Request a token that can only open the link, and that ends with `secret`."""
        account = self._release.namespace, f"vk-{self._release.name}-dial"
        bound_to = secret["metadata"]["name"], secret["metadata"]["uid"]
        token = await tokens.request(self._api, *account, *bound_to, lifetime)
        return Ticket(pairing.own_ca(), token)

    def _path(self, name: str) -> str:
        return SECRETS.at(self._release.namespace, name)

    async def _find(self, name: str) -> Json | None:
        return await self._api.find(self._path(name))

    async def _delete(self, *secrets: Json | None) -> None:
        for secret in filter(None, secrets):
            await self._api.delete(SECRETS.of(secret), uid=secret["metadata"]["uid"])

    def _secret(self, name: str, content: msgspec.Struct) -> Json:
        """Build the manifest of one of the peering's Secrets, with `content` as its data."""
        release = self._release
        side = layout.PeeringSide(
            self._api, release.name, self._consumer_id, home=release.namespace
        )
        return side.secret(name) | {"data": pairing.to_data(content)}
