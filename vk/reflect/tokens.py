"""The consumer's service-account tokens, kept in one provider Secret for each pod."""

import base64
import random
import time

from vk.copies import lag, marks
from vk.copies.marks import Held
from vk.copies.references import TOKEN_PREFIX, projections, token_key, token_secret
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import SECRETS, SERVICE_ACCOUNTS, Json, seconds
from vk.kube.status import finished
from vk.reflect.kind import Context, Kind

WORKERS = 4
# As shares of a token's life. A kubelet renews at 80%, but a copy takes a minute to reach the pod.
RENEW_BETWEEN = (0.5, 0.6)
LONGEST_USE = 24 * 3600.0  # A kubelet too renews any token that is a day old.
LONGEST_TIMER = 300.0  # Timers stop while a laptop sleeps, so a long one could be late.
RECHECK = 10.0


def wanted_tokens(pod: Json) -> dict[str, Json]:
    """Return a TokenRequest spec for each token that the pod mounts, by its key in the Secret."""
    meta = pod["metadata"]
    bound = {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]}
    return {
        token_key(token): {
            "audiences": [token["audience"]] if token.get("audience") else [],
            "expirationSeconds": token.get("expirationSeconds"),
            "boundObjectRef": bound,
        }
        for source in projections(pod["spec"])
        if (token := source.get("serviceAccountToken"))
    }


class Tokens(Kind):
    """Issues, renews and deletes the token Secrets. Keys are those of the provider's Secrets."""

    resources = (SECRETS,)
    disposable = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._secrets = context.stores[SECRETS]
        self._origins: dict[Key, Key] = {}  # The pod of each Secret that someone deleted.
        self._ended: set[Key] = set()  # The Secrets of pods whose deletion the watch showed.
        self.controller = Controller("tokens", self._reconcile, self._all_keys, self.view, WORKERS)
        self.controller.watch(self._secrets.copies, self._secret_changed)
        self.controller.watch(self.view.pods, self._pod_changed)
        self.controller.watch(self.view.copies, self._copy_changed)

    def _all_keys(self) -> Keys:
        """Return the keys of the token Secrets that are cached from the provider."""
        return [key for key in self._secrets.copies.everything() if key[1].startswith(TOKEN_PREFIX)]

    async def provide(self, pod: Json, copy: Json) -> None:
        """Write the pod's ServiceAccount tokens to a Secret in the copy's namespace."""
        await self._issue(pod, (key_of(copy)[0], token_secret(pod["metadata"]["uid"])))

    async def resume(self, pod: Json) -> None:
        """Write a running pod's token Secret again, if it is missing or due for renewal."""
        await self._issue(pod, self._key(pod))  # The Secret may have gone while no replica led.

    async def _issue(self, pod: Json, key: Key | None) -> None:
        """Write new tokens to the pod's Secret, unless its tokens are still fresh.

        Raises Held if the ServiceAccount is missing or the Secret cannot be written.
        """
        if not key or self._is_fresh(key) or not (wanted := wanted_tokens(pod)):
            return
        async with self._secrets.lock(key):
            if self._is_fresh(key):
                return
            data, life = {}, LONGEST_USE / RENEW_BETWEEN[1]
            for name, spec in wanted.items():
                issued = await self._request(pod, spec)
                data[name] = base64.b64encode(issued["status"]["token"].encode()).decode()
                # Both times are the consumer's, so a wrong clock here does no harm.
                created = issued["metadata"].get("creationTimestamp")
                start = seconds(created) if created else time.time()
                life = min(life, seconds(issued["status"]["expirationTimestamp"]) - start)
            due = time.time() + max(life * random.uniform(*RENEW_BETWEEN), RECHECK)
            notes = marks.origin_marks(pod) | {marks.RENEW_AT: str(int(due))}
            await self._secrets.put(key, {"type": "Opaque", "data": data}, notes)

    def _is_fresh(self, key: Key) -> bool:
        return _renew_at(self._secrets.known(key)) > time.time()

    async def _request(self, pod: Json, spec: Json) -> Json:
        """Ask the consumer for a token. Raises Held if the pod's ServiceAccount is missing."""
        account = pod["spec"].get("serviceAccountName") or "default"
        path = SERVICE_ACCOUNTS.at(pod["metadata"]["namespace"], account, "token")
        body = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec}
        try:
            return await self.view.consumer.create(path, body)
        except ApiError as error:
            if error.status == 404 and not lag.may_be_lag(error):
                raise Held("MissingConfig", f"No token for the pod: {error.message}") from None
            raise

    async def _reconcile(self, key: Key) -> None:
        """Renew a Secret while its pod runs, and delete it once both pod and copy are gone."""
        secret = self._secrets.known(key)
        origin = marks.origin(secret) if secret else self._origins.get(key)
        pod = self.view.pods.get(origin) if origin else None
        if pod and self._key(pod) == key:
            self._ended.discard(key)  # A restore of the consumer can bring a pod back.
            if not finished(pod):
                await self._issue(pod, key)
                wait = _renew_at(self._secrets.known(key)) - time.time()
                self.controller.add(key, min(max(wait, 1.0), LONGEST_TIMER))
        elif secret and origin and all(origin):
            copy = self.view.copies.get((key[0], marks.copy_name(key[0], origin[1])))
            if copy and token_secret(marks.annotation(copy, marks.UID)) == key[1]:
                return  # The key is queued again when the copy goes.
            if not self.view.copies.covers(key[0]) or (
                key not in self._ended
                and marks.is_copy_of(secret, await self.view.live_pod(origin))
            ):
                self.controller.add(key, RECHECK)
                return
            await self._secrets.remove(key)
        self._origins.pop(key, None)
        self._ended.discard(key)

    def _key(self, pod: Json) -> Key | None:
        """Return the key of the pod's token Secret, or None if the pod is to have no copy."""
        place = self.view.place(pod)
        return (place[0], token_secret(pod["metadata"]["uid"])) if place else None

    def _secret_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """In the leader, yield a token Secret's key, and remember the pod of a deleted one."""
        if self.view.leading and key[1].startswith(TOKEN_PREFIX):
            if old and not new:
                self._origins[key] = marks.origin(old)
            yield key

    def _pod_changed(self, _: Key, old: Json | None, new: Json | None) -> Keys:
        """In the leader, note that a pod is gone, and yield the key of its token Secret."""
        if self.view.leading and old and marks.replaced(old, new) and (key := self._key(old)):
            self._ended.add(key)
            yield key

    def _copy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """When a pod's copy is deleted or replaced, yield the key of its token Secret."""
        if old and marks.replaced(old, new):
            yield key[0], token_secret(marks.annotation(old, marks.UID))


def _renew_at(secret: Json | None) -> float:
    """Return the Unix time at which the Secret's tokens are due for renewal, or 0 if unknown."""
    text = marks.annotation(secret, marks.RENEW_AT) if secret else ""
    return float(text) if text.isdecimal() else 0.0
