"""Asks the provider, with a dry run of a pod's copy, whether it would refuse the pod.

That covers all of its admission: Pod Security, a guest's terms, quotas, limits and webhooks.
"""

import asyncio
import copy
import json
import re
import time
from typing import NamedTuple, Protocol

from vk.copies import eligibility, marks
from vk.copies.creation import is_refusal
from vk.copies.marks import Held
from vk.copies.references import containers
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json
from vk.node.provider import ProviderHealth
from vk.peering.live import LiveOptions
from vk.peering.names import Peering
from vk.pods import translate

FRESH = 5.0  # For this long a verdict serves all pods with the same copy, so a burst needs few.
REMEMBERED = 1000  # Verdicts. An older one serves while the provider cannot be asked.
AT_ONCE = 4  # Dry runs. Any pod can call the webhook, and must not flood the provider through it.
MAX_MESSAGE = 1000  # Characters of a refusal, which goes into an annotation.

_NAME = "vk-trial"
_API_SERVER = ("localhost", 443)  # No trial runs, so any address will do.
_TOKEN_VOLUME = re.compile(r"kube-api-access-[a-z0-9]{5}")  # Its name differs in each pod.
# A refusal with these words is about a namespace that is not ready, and not about the pod.
_NOT_READY = ("being terminated", "cannot create resource", "service account", "status unknown for")
# A quota that has no room for what the Node's allocatable counts too.
_FULL = re.compile(
    r"exceeded quota: \S+ requested: ((count/pods|pods|cpu|memory|requests\.[^=]+)=[^,]+,)+ used"
)


class Provider(Protocol):
    api: Api
    peering: Peering
    health: ProviderHealth


class NotReady(Exception):
    """The provider's namespace, or vk's rights in it, may be there in a moment."""


class Verdict(NamedTuple):
    refusal: str | None
    until: float


def stand_in(pod: Json, namespace: str) -> Json:
    """Return the pod to try in place of `pod`, with no command, arguments or variables' values.

    Those can be secret, and most pods that are tried go on to run on a real node.
    """
    spec = copy.deepcopy(pod["spec"])
    for container in containers(spec):
        container.pop("command", None)
        container.pop("args", None)
        container["env"] = [{"name": each["name"]} for each in container.get("env") or []]
    identity = {"namespace": namespace, "name": _NAME, "uid": _NAME}
    return {"metadata": pod["metadata"] | identity, "spec": spec}


def refusal_in(error: ApiError, peering: Peering, *, is_dynamic: bool = False) -> str | None:
    """Return the reason to keep a pod off the node that this answer to its dry run gives, if any.

    Raises NotReady if the answer says nothing about the pod.
    """
    about_the_pod = is_refusal(error) and error.status < 500 and error.status not in (401, 404)
    if not about_the_pod or any(words in error.message for words in _NOT_READY):
        raise NotReady
    # With one namespace, the Node offers just what its quota leaves. The scheduler then keeps the
    # pod waiting, and it can still overflow once there is room. With --dynamic-namespaces, no
    # quota lowers what the Node offers.
    if len(peering.namespaces) == 1 and not is_dynamic and _FULL.search(error.message):
        return None
    return f"The provider would refuse the pod: {error.message}"[:MAX_MESSAGE]


class Trials:
    """Tries pods in the provider, and remembers the verdicts."""

    def __init__(self, provider: Provider, live: LiveOptions) -> None:
        self._provider = provider
        self._live = live
        self._turn = asyncio.Semaphore(AT_ONCE)
        self._verdicts: dict[str, Verdict] = {}  # By the digest of a pod, the oldest first.

    async def refusal(self, pod: Json) -> str | None:
        """Return why the provider would refuse a `stand_in`, or None.

        Raises NotReady or KubeError if it cannot tell yet.
        """
        key = _digest(pod)
        async with self._turn:
            known = self._verdicts.get(key)
            if self._provider.health.error or (known and time.monotonic() < known.until):
                return known.refusal if known else None
            return self._remember(key, await self._try(pod))

    def give_up(self, pod: Json) -> str | None:
        """Return the last refusal of such a pod, if any, and spare the next ones the wait."""
        known = self._verdicts.get(key := _digest(pod))
        return self._remember(key, known.refusal if known else None)

    def _remember(self, key: str, refusal: str | None) -> str | None:
        """Store the verdict as the newest, and return `refusal`."""
        self._verdicts.pop(key, None)
        self._verdicts[key] = Verdict(refusal, time.monotonic() + FRESH)
        if len(self._verdicts) > REMEMBERED:
            del self._verdicts[next(iter(self._verdicts))]
        return refusal

    async def _try(self, pod: Json) -> str | None:
        """Create the pod's copy as a dry run, and return any refusal. Raises NotReady."""
        peering = self._provider.peering
        if pod["metadata"]["namespace"] not in peering.namespaces:
            raise NotReady  # The API server has heard of a new namespace before this replica.
        destination = translate.Destination(peering, _API_SERVER, self._live.options.placement)
        try:
            eligibility.check(pod, peering)
            trial = translate.translate(pod, destination)
            meta = trial["metadata"]
            meta["generateName"] = f"{meta.pop('name')}-"
            await self._provider.api.create(
                PODS.at(meta["namespace"]), trial, params={"dryRun": "All"}
            )
        except Held as why:
            return str(why)[:MAX_MESSAGE]
        except ApiError as error:
            is_dynamic = bool(self._live.options.dynamic_namespaces)
            return refusal_in(error, peering, is_dynamic=is_dynamic)
        return None


def _digest(pod: Json) -> str:
    """Return a key that is the same for all pods of one template."""
    meta = {key: pod["metadata"].get(key) for key in ("namespace", "labels", "annotations")}
    return marks.digest(_TOKEN_VOLUME.sub("", json.dumps([meta, pod["spec"]])))
