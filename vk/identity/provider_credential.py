"""Gets, keeps and renews vk's credential for the provider. vk/peering/join.py has the protocol."""

import asyncio
import contextlib
import logging
import math
import time
from dataclasses import replace

from vk.identity import joining
from vk.identity.joining import Refused
from vk.kube import cluster, tokens
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.controller import Controller, WorkKey
from vk.kube.credentials import Credential
from vk.kube.errors import ApiError, Unreachable
from vk.kube.resources import SECRETS, Json
from vk.peering import join, layout, remedies
from vk.peering.conditions import Type
from vk.peering.join import token_of
from vk.peering.layout import PeeringSide
from vk.peering.names import CERTIFICATE_LIFETIME, guest_id
from vk.peering.release import Release
from vk.peering.remote import Remote

log = logging.getLogger(__name__)

CHECK_INTERVAL = 30.0  # Between checks of a working credential, and at least between renewals.
RETRY_INTERVAL = 3.0  # While vk has none.
# A lasting token is deleted this long after it was swapped, as the replicas of the earlier vk use
# it until the rollout has replaced them.
ROLLOUT_SECONDS = 55.0
_KEY = ("", "credential")


def supersedes(found: Remote, held: Remote, *, rejected: bool) -> bool:
    """Whether a replica should take the stored credential in place of the one that it holds.

    An older one that a restore or a GitOps tool has put back is taken only if `held` is rejected.
    """
    if found == held or (found.name, found.id) != (held.name, held.id):
        return False
    return rejected or join.issued_at(token_of(found)) >= join.issued_at(token_of(held))


class ProviderCredential:
    """The RemoteSource of a vk that dials the provider, and the CredentialSource of its client."""

    def __init__(self, release: Release, consumer_id: str) -> None:
        self.leading = False
        self._release = release
        self._consumer = PeeringSide(release.api, release.name, consumer_id, home=release.namespace)
        self._stored = release.cache(SECRETS, join.credential_name(release.name))
        self._offered = release.cache(SECRETS, layout.join_name(release.name))
        self._held: Remote | None = None  # As it is stored.
        self._in_use: asyncio.Future[Remote] = asyncio.get_running_loop().create_future()
        self._rejected = False  # Whether the provider's last word on `_held` was 401.
        self._repair = remedies.repair(release.name, installed=True)
        self._renewed_at = -math.inf
        self._delete_lasting_at: float | None = None
        self._controller = Controller("credential", self._reconcile, lambda: [_KEY], self, 1)
        self._stored.listen(lambda *_: self._follow())
        for cache in (self._stored, self._offered):
            self._controller.watch(cache, lambda *_: [_KEY])

    async def run(self) -> None:
        """Watch the credential's Secret and the join Secret until cancelled."""
        await asyncio.gather(self._stored.run(), self._offered.run())

    async def lead(self) -> None:
        """Join the provider and renew the credential until cancelled. Only the leader runs this."""
        await self._stored.synced.wait()
        await self._offered.synced.wait()
        if self._held and not self._rejected:
            self._release.conditions.ok(Type.CREDENTIAL)
        self.leading = True
        try:
            await self._controller.run()
        finally:
            self.leading = False

    async def wait(self) -> Remote:
        """Return the provider, once this replica holds a credential for it."""
        return await asyncio.shield(self._in_use)

    async def get(self) -> Credential:
        """Return the credential that this replica now holds for the provider."""
        assert self._held
        return await self._held.access.credentials.get()

    def rejected(self) -> None:
        """Note a 401 from the provider: look for a newer stored credential, and reconcile."""
        if not self._rejected:
            self._rejected = True
            self._follow()
            self._controller.add(_KEY)

    def _read_stored(self) -> Remote | None:
        """Return the credential in the cached Secret, or None if there is none."""
        guest = self._release.live.options.guest
        known_as = (guest, guest_id(guest)) if guest else None
        name, consumer_id = known_as or (self._consumer.name, self._consumer.consumer_id)
        return join.read_credential(_only(self._stored), name, consumer_id)

    def _follow(self) -> None:
        """Take the stored credential, if it supersedes the one that this replica holds."""
        found, held = self._read_stored(), self._held
        if found and (not held or supersedes(found, held, rejected=self._rejected)):
            self._hold(found)

    def _hold(self, remote: Remote) -> None:
        """Make all of vk's requests to the provider use this credential from now on."""
        self._held, self._rejected = remote, False
        access = replace(remote.access, server=self._server(remote), credentials=self)
        if not self._in_use.done():
            self._in_use.set_result(replace(remote, access=access))
        shared = self._in_use.result().access
        for name in ("server", "ca", "tls_name", "proxy_url", "insecure"):
            setattr(shared, name, getattr(access, name))

    def _server(self, remote: Remote) -> str:
        """Return the provider's URL: --remote-server, or else the one in the credential."""
        return self._release.live.options.remote_server or remote.access.server

    async def _store(self, remote: Remote) -> None:
        """Write the credential to its Secret, and use it. Raises Refused if that is forbidden."""
        try:
            await join.store_credential(self._consumer, remote)
        except ApiError as error:
            problem = f"vk cannot store its credential for the provider, as {error}"
            raise Refused("NotStored", problem, f"{self._repair}.") from None
        self._hold(remote)

    async def _reconcile(self, key: WorkKey) -> None:
        """Keep the held credential valid, or else accept the join Secret. Set the condition."""
        conditions = self._release.conditions
        try:
            if not (self._held and await self._keep(self._held)):
                await joining.accept(
                    self._release, self._consumer, _only(self._offered), self._held, self._store
                )
                log.info("joined the provider")
        except Refused as refused:
            conditions.set(refused.condition)
            self._controller.add(key, RETRY_INTERVAL)
        else:
            conditions.ok(Type.CREDENTIAL)
            self._controller.add(key, CHECK_INTERVAL)

    async def _keep(self, held: Remote) -> bool:
        """Store the credential again if it is gone, and renew it when that is due.

        Returns False if vk must join instead.
        """
        if not self._rejected and self._read_stored() != held:
            await self._store(held)
        async with Api(replace(held.access, server=self._server(held))) as api:
            try:
                await cluster.version(api, cluster.REACH_TIMEOUT)
                self._rejected = False
                await self._renew(api, held)
            except Unreachable:
                if not joining.leads_elsewhere(_only(self._offered), held):
                    raise
                return False
            except ApiError as error:
                if error.status != 401:
                    raise
                self._rejected = held is self._held
                return held is not self._held
        return True

    async def _renew(self, api: Api, held: Remote) -> None:
        """Replace a token that is due, or a lasting one as soon as the provider allows that."""
        if not (claims := tokens.claims(token_of(held))):
            return  # Somebody has given vk a credential of another kind.
        lasting = SECRETS.at(claims.namespace, join.lasting_token_name(held.name))
        if uid := claims.secret_uid:
            await self._delete_lasting(api, lasting)
            # The second test matters if this machine's clock is far ahead of the provider's.
            recent = time.monotonic() - self._renewed_at < CHECK_INTERVAL
            if time.time() < claims.renewal_due or recent:
                return
        elif not (uid := await _owner_uid(api, lasting)):
            return
        seconds = min(self._release.live.options.certificate_lifetime, CERTIFICATE_LIFETIME)
        place = claims.namespace, claims.account, join.accepted_name(held.name)
        try:
            token = await tokens.request(api, *place, uid, seconds)
        except ApiError as error:
            if error.status == 401 or error.status >= 429:
                raise
            raise Refused(
                "NotRenewed",
                f"vk cannot renew its credential for the provider, as {error}",
                "Ask the provider's admin to run `vk invite` again."
                if self._release.live.options.guest
                else f"{self._repair}, so that the provider's release is whole.",
            ) from None
        await self._store(replace(held, access=replace(held.access, credentials=Credential(token))))
        self._renewed_at = time.monotonic()

    async def _delete_lasting(self, api: Api, path: str) -> None:
        """Delete the lasting token that the peering may have had, once in each process."""
        if self._delete_lasting_at is None:
            self._delete_lasting_at = time.monotonic() + ROLLOUT_SECONDS
        elif time.monotonic() > self._delete_lasting_at:
            with contextlib.suppress(ApiError):
                await api.delete(path)
                self._delete_lasting_at = math.inf


async def _owner_uid(api: Api, lasting: str) -> str | None:
    """Return the UID of the acceptance, which the agent makes the owner of a lasting token.

    Returns None while the provider has no agent.
    """
    try:
        secret = await api.metadata(lasting)
    except ApiError as error:
        if error.status == 403:
            return None
        raise
    owners = secret["metadata"].get("ownerReferences", ()) if secret else ()
    return next((str(each["uid"]) for each in owners if each["kind"] == "Secret"), None)


def _only(cache: Cache) -> Json | None:
    """Return the object in a cache that watches one name, or None if it is absent."""
    return next(cache.values(), None)
