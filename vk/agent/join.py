"""Keeps a join Secret ready until a consumer accepts it. vk/peering/join.py has the protocol."""

import asyncio
import contextlib
import time
from dataclasses import replace

from vk.errors import VkError
from vk.kube import cluster, tokens
from vk.kube.api import APPLY
from vk.kube.controller import Controller, WorkKey
from vk.kube.errors import KubeError
from vk.kube.resources import SECRETS, SERVICE_ACCOUNTS, Json, Resource, seconds
from vk.peering import join, remedies
from vk.peering.conditions import Type
from vk.peering.join import ACCEPTED_AS, ACCEPTED_BY, EXPIRES_ANNOTATION
from vk.peering.layout import PeeringSide, annotations_of, join_name
from vk.peering.release import Release

# A consumer has this long to finish a join that it has begun. That is time for its other replica
# to take over, or for a restart of either API server.
FINISH_SECONDS = 600
CHECK_INTERVAL = 60.0  # While a join Secret exists, as its token ages.
_KEY = ("", "join")


class Join:
    """The agent's side of the join."""

    leading = True

    def __init__(self, release: Release) -> None:
        name, consumer_id = release.name, release.live.options.consumer_id or ""
        self._release = release
        self._api = release.api
        self._side = PeeringSide(release.api, name, consumer_id, home=release.namespace)
        self._controller = Controller("join", self._reconcile, lambda: [_KEY], self, 1)
        names = (join_name, join.accepted_name, join.retry_name, join.lasting_token_name)
        self._caches = [release.cache(SECRETS, each(name)) for each in names]
        self._caches.append(release.cache(SERVICE_ACCOUNTS, join_name(name)))
        for cache in self._caches:
            self._controller.watch(cache, lambda *_: [_KEY])

    async def run(self) -> None:
        """Keep the join Secret, and report the Join condition, until cancelled."""
        self._release.conditions.waiting(Type.JOIN, "Starting", "the join Secret is not ready yet")
        await asyncio.gather(self._controller.run(), *(cache.run() for cache in self._caches))

    async def _find(self, name: str, kind: Resource = SECRETS) -> Json | None:
        """Read a Secret, or another `kind`, from the release's namespace. None if absent."""
        return await self._api.find(kind.at(self._release.namespace, name))

    async def _delete(self, secret: Json) -> None:
        await self._api.delete(SECRETS.of(secret), uid=secret["metadata"]["uid"])

    async def _reconcile(self, key: WorkKey) -> None:
        """Offer a join Secret until one is accepted, then delete the offer if vk has not."""
        name, conditions = self._side.name, self._release.conditions
        try:
            # From the server, and in this order: vk creates the second before it deletes the first.
            offered = await self._find(join_name(name))
            accepted = await self._acceptance(offered)
            if not accepted:
                await self._offer(offered)
            elif offered and time.time() > _later_creation(offered, accepted) + FINISH_SECONDS:
                await self._delete(offered)
        except KubeError as error:
            repair = remedies.repair(name, installed=True)
            problem = f"the agent cannot keep the Secret {join_name(name)}: {error}"
            conditions.waiting(Type.JOIN, "Refused", problem, f"{repair}.")
            raise
        conditions.ok(Type.JOIN, "Accepted" if accepted else "Open")
        if offered:
            self._controller.add(key, _seconds_to_next_check(offered))

    async def _acceptance(self, offered: Json | None) -> Json | None:
        """Return the Secret that records the acceptance, or None if the join is open.

        It first serves a consumer's request to retry, and sets the owners of the Secrets.
        """
        name = self._side.name
        accepted = await self._find(join.accepted_name(name))
        if retry := await self._find(join.retry_name(name)):
            if accepted and offered and is_same_consumer(retry, accepted):
                await self._delete(accepted)
                accepted = None
            await self._delete(retry)
        lasting = await self._find(join.lasting_token_name(name))
        if lasting and not lasting["metadata"].get("ownerReferences"):
            accepted = accepted or await self._accept_for(lasting)
            # So the lasting token goes when the acceptance does, and its holder learns the UID.
            await self._set_owner(lasting, SECRETS, accepted)
        if accepted and not accepted["metadata"].get("ownerReferences"):
            # Deleting the account ends its tokens, so the acceptance must go with it.
            account = await self._api.get(
                SERVICE_ACCOUNTS.at(self._release.namespace, self._side.deployment)
            )
            await self._set_owner(accepted, SERVICE_ACCOUNTS, account)
        return accepted

    async def _accept_for(self, lasting: Json) -> Json:
        """Record the acceptance of a peering from before tokens expired."""
        side, said = self._side, annotations_of(lasting)
        secret = side.secret(join.accepted_name(side.name))
        secret["metadata"]["annotations"] = {
            ACCEPTED_BY: said.get(ACCEPTED_BY, side.consumer_id),
            ACCEPTED_AS: said.get(ACCEPTED_AS, side.name),
        }
        return await self._api.apply(SECRETS.of(secret), secret)

    async def _set_owner(self, secret: Json, kind: Resource, owner: Json) -> None:
        """Make `owner` the Secret's only owner, and give the Secret the peering's labels."""
        reference = {"apiVersion": kind.api_version, "kind": kind.kind}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        metadata = {"uid": secret["metadata"]["uid"], "labels": self._side.labels}
        await self._api.patch(
            SECRETS.of(secret), {"metadata": metadata | {"ownerReferences": [reference]}}
        )

    async def _offer(self, offered: Json | None) -> None:
        """Keep a fresh token in the join Secret, unless `vk invite` has put that in a file."""
        side = self._side
        if offered and (expires := annotations_of(offered).get(EXPIRES_ANNOTATION)):
            if offered.get("data") and seconds(expires) < time.time():
                await self._end(offered, expires)
            return
        wanted = join.Join(
            name=side.name,
            id=side.consumer_id,
            namespace=side.release_namespace,
            provider=await cluster.cluster_id(self._api),
            token="",
            server=self._release.live.options.remote_server or "",
            ca=(self._api.access.ca or b"").decode().strip(),
        )
        account = await self._find(join_name(side.name), SERVICE_ACCOUNTS)
        if not (offered and account and is_current(offered, wanted, account, time.time())):
            await join.issue(side, wanted, join.LIFETIME)
            await asyncio.sleep(1)  # With a wrong clock, every new token would be due at once.

    async def _end(self, offered: Json, expires: str) -> None:
        """Replace an expired invitation's Secret with an empty one, as its token may outlast it."""
        await self._delete(offered)
        empty = self._side.secret(offered["metadata"]["name"])
        empty["metadata"]["annotations"] = {EXPIRES_ANNOTATION: expires}
        # Without force, this fails if `vk invite` has just made a new one.
        await self._api.patch(SECRETS.of(empty), empty, APPLY, params={"fieldManager": "vk-agent"})


def is_same_consumer(retry: Json, accepted: Json) -> bool:
    """Whether the consumer that asks to try again is the one that has accepted."""
    asking, known = annotations_of(retry), annotations_of(accepted)
    return all(key in known and asking.get(key) == known[key] for key in (ACCEPTED_BY, ACCEPTED_AS))


def is_current(secret: Json, wanted: join.Join, account: Json, now: float) -> bool:
    """Whether the join Secret holds `wanted`, with a token that works and is not due."""
    with contextlib.suppress(VkError):
        found = join.read_join(secret)
        claims = tokens.claims(found.token)
        uids = secret["metadata"]["uid"], account["metadata"]["uid"]
        if claims and (claims.secret_uid, claims.account_uid) == uids:
            return now < claims.renewal_due and replace(found, token="") == wanted
    return False


def _later_creation(*objects: Json) -> float:
    return max(seconds(each["metadata"]["creationTimestamp"]) for each in objects)


def _seconds_to_next_check(offered: Json) -> float:
    expires = annotations_of(offered).get(EXPIRES_ANNOTATION)
    left = seconds(expires) - time.time() if expires else 0
    return min(left, CHECK_INTERVAL) if left > 0 else CHECK_INTERVAL
