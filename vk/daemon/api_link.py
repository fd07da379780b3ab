"""vk's way to a private provider: the link that the provider's agent dials.

A loopback port leads over the link to the provider's API server. TLS runs from vk to that server,
so the rest of vk treats the port as it would any other address of a cluster.
"""

import asyncio
import socket
import time

from vk.daemon.link_offer import Offers
from vk.daemon.siblings import Siblings
from vk.errors import VkError
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.dial import CONNECT_TIMEOUT, join_host
from vk.kube.errors import Unreachable
from vk.link import Links, pairing
from vk.link.pairing import Grant
from vk.link.relay import Relay
from vk.peering import layout
from vk.peering.conditions import Type
from vk.peering.join import accepted_name
from vk.peering.release import Release
from vk.peering.remote import Remote
from vk.runtime import serving, sockets

REFRESH_INTERVAL = 120.0  # A fifth of the life of the provider's token.
RETRY_INTERVAL = 1.0  # Also the shortest time between two requests for a token.
PATIENCE = 60.0  # The agent may first have to start, and it redials at least every 13 s.


class ApiLink:
    """Gives vk an address and a token for a private provider, as a RemoteSource does for others."""

    def __init__(self, release: Release, consumer_id: str, metrics_port: int) -> None:
        self._release = release
        self._links = Links(socket.gethostname())
        self._offers = Offers(release, consumer_id, self._links)
        # It resolves no target, so the provider reaches nothing in the consumer.
        self._relay = Relay(self._links, admit=lambda *_: "vk/node")
        address = join_host(sockets.LOOPBACK, self._relay.listen_on_loopback(pairing.TARGET))
        self._access = ClusterAccess("provider", f"https://{address}", self)
        self._credential = Credential()
        self._remote: Remote | None = None
        self._usable = asyncio.Event()  # Set while a link is up, and a token has come over it.
        self._refresh = asyncio.Event()
        self._usable_at = time.monotonic()
        self.siblings = Siblings(release, self._links, self._usable, metrics_port)
        self._links.on_question = self._offers.renew
        self._links.on_document = lambda _: self._refresh.set()  # The provider's terms are new.
        self._links.listen(self._link_changed)

    async def run(self) -> None:
        """Accept the agent's links, and keep a token for the provider, until cancelled."""
        with serving.listen(None, pairing.PORT, "pod") as listener:
            async with asyncio.TaskGroup() as group:
                for part in (self._offers, self._relay, self.siblings):
                    group.create_task(part.run())
                group.create_task(self._links.serve(listener, self._offers))
                await self._keep_grant()

    async def lead(self) -> None:
        """Keep an offer open until an agent accepts it. Only the leader runs this."""
        await self._offers.lead()

    async def wait(self) -> Remote:
        """Return the provider, once its agent has dialled and sent a token."""
        while not self._remote:
            await self._usable.wait()
        return self._remote

    async def get(self) -> Credential:
        """Return the provider's token. Raises Unreachable if no link comes up within seconds."""
        if not self._usable.is_set():
            await serving.wait_at_most(CONNECT_TIMEOUT, self._usable)
        if not self._usable.is_set():
            cause = OSError("no agent has dialled vk")
            raise Unreachable("provider", "the other end of the link", cause, sent=False)
        return self._credential

    def rejected(self) -> None:
        """Ask the agent for a new token, as the provider has answered 401."""
        self._refresh.set()

    def _link_changed(self) -> None:
        """Mark the link as unusable, and wake the task that asks the agent for a token."""
        if self._usable.is_set():
            self._usable_at = time.monotonic()
        self._usable.clear()
        self._refresh.set()

    async def _keep_grant(self) -> None:
        """Ask the agent for a token when a link comes up, after a 401, and before it expires."""
        while True:
            self._refresh.clear()
            if not self._links.up:
                self._report_down()
            elif grant := await self._ask():
                self._use(grant)
                await asyncio.sleep(RETRY_INTERVAL)
                await serving.wait_at_most(REFRESH_INTERVAL, self._refresh)
                continue
            await serving.wait_at_most(RETRY_INTERVAL, self._refresh)

    async def _ask(self) -> Grant | None:
        """Ask the agent for a token. Return None if that fails, or if the link is then down."""
        try:
            grant = pairing.decode(await self._links.ask(b"grant"), Grant)
        except VkError as error:
            self._release.conditions.waiting(
                Type.API_LINK,
                "NoToken",
                f"the provider's agent has dialled vk, but gives it no token: {error}".rstrip("."),
                "The provider's admin finds the cause in the agent's log.",
            )
            return None
        return grant if self._links.up else None

    def _use(self, grant: Grant) -> None:
        """Put `grant` in force. Raises VkError, to restart vk, if the peering has a new name."""
        remote = Remote(self._access, grant.name, grant.id, grant.namespace)
        known = self._remote or remote
        if (known.name, known.id, known.namespace) != (grant.name, grant.id, grant.namespace):
            raise VkError(f"the provider now knows this peering as {grant.name}; starting again.")
        self._remote = known
        self._access.ca, self._access.tls_name = grant.ca.encode(), grant.tls_name
        self._credential = Credential(grant.token)
        self._release.follow_terms(grant.namespaces)
        self._release.conditions.ok(Type.API_LINK)
        self._usable.set()

    def _report_down(self) -> None:
        """Set the condition that says why this replica has no link."""
        release = self._release
        conditions, home = release.conditions, release.namespace
        join, accepted = layout.join_name(release.name), accepted_name(release.name)
        if not self._offers.accepted:
            conditions.waiting(
                Type.API_LINK,
                "NotJoined",
                "no provider has joined yet",
                f"Its admin runs `vk invite GUEST --request FILE`. With Helm alone, copy the data "
                f"of the Secret {home}/{join} to the provider's release.",
            )
            return
        problem = "the provider's agent has no link to vk"
        if time.monotonic() - self._usable_at < PATIENCE:
            conditions.waiting(Type.API_LINK, "NoLink", problem)
            return
        conditions.failed(
            Type.API_LINK,
            "NoLink",
            problem,
            f"Check that the agent runs, and reaches {release.live.options.server}; its log says "
            f"why not. The API server there must reach TCP port {pairing.PORT} of vk's pods. If "
            f"the agent has lost its credential, delete the Secret {home}/{accepted} and "
            "join again.",
        )
