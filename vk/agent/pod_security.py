"""Finds the Pod Security level that the provider enforces in a namespace with no label.

The API does not publish that default, and any label hides it. So a pod is tried, as a dry run, in
an empty namespace that is made for the purpose, and where no pod is ever offloaded.
"""

import asyncio
import contextlib
import hashlib
import logging
import math
import time

from vk.agent.rules import ENFORCE
from vk.errors import VkError
from vk.kube.api import APPLY, Api
from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.peering.layout import full_name, labels_of
from vk.peering.names import Peering

log = logging.getLogger(__name__)

PROBE = "vk-probe"  # The pod's name, and the start of its namespace's.
PROBE_LABEL = "vk/probe"
# The agent's rights name these namespaces. There are several, as each takes a while to go.
PROBE_NAMESPACES = 4
ACCOUNT_WAIT = 30.0  # For the provider to give a new namespace its default ServiceAccount.
REMEMBER = 60.0  # The default changes only when the API servers restart.


class UnknownLevel(VkError):
    def __init__(self, cause: str) -> None:
        self.problem = f"cannot learn the provider's Pod Security level: {cause}"
        self.remedy = "Give one with --pod-security (with Helm alone, set podSecurity)."
        super().__init__(f"{self.problem}. {self.remedy}")


class DefaultLevel:
    """Finds the level of a peering's new namespaces, and remembers it for a while."""

    def __init__(self, provider: Api, peering: Peering) -> None:
        self._provider = provider
        self._id = _probe_id(peering.remote_name, peering.remote_id)
        self._names = probe_namespaces(peering.remote_name, peering.remote_id)
        self._lock = asyncio.Lock()
        self._level, self._found_at = "", -math.inf

    async def find(self) -> str:
        """Return `baseline`, or the provider's default if that is stricter. Raises VkError."""
        async with self._lock:
            if time.monotonic() - self._found_at > REMEMBER:
                try:
                    self._level, self._found_at = await self._probe(), time.monotonic()
                except ApiError as error:
                    raise UnknownLevel(error.message) from None
            return self._level

    async def _probe(self) -> str:
        """Find the level enforced in a temporary empty namespace, then delete the namespace."""
        namespace = await self._empty_namespace()
        try:
            return await _level_in(self._provider, full_name(namespace))
        finally:
            await _remove(self._provider, namespace)

    async def _empty_namespace(self) -> Json:
        """Create a namespace to probe in, or return the one that a killed process has left."""
        labels = {PROBE_LABEL: self._id}
        for name in self._names:
            if not (found := await self._provider.find(NAMESPACES.named(name))):
                body = NAMESPACES.new({"name": name, "labels": labels})
                return await self._provider.create(NAMESPACES.at(), body)
            if not deleting(found) and labels_of(found).get(PROBE_LABEL) == self._id:
                return found
        raise UnknownLevel(f"the namespaces {PROBE}-{self._id}-* are still being deleted")


async def likely_default_level(provider: Api) -> str:
    """Guess what `DefaultLevel` would find, for --dry-run, which may create no namespace.

    The pod is tried in one of Kubernetes' own namespaces that has no level, if there is one.
    """
    for name in ("default", "kube-public"):
        with contextlib.suppress(ApiError):
            if ENFORCE not in labels_of(await provider.get(NAMESPACES.named(name))):
                return await _level_in(provider, name)
    return "baseline"


async def remove_probes(provider: Api, name: str, consumer_id: str) -> None:
    """Delete the empty namespaces that a killed process has left. Errors are ignored."""
    query = {"labelSelector": f"{PROBE_LABEL}={_probe_id(name, consumer_id)}"}
    with contextlib.suppress(KubeError):
        for each in await provider.items(NAMESPACES.at(), query):
            if not deleting(each):
                await _remove(provider, each)


async def _remove(provider: Api, namespace: Json) -> None:
    """Delete the probe's namespace. A failure is only logged."""
    try:
        await provider.delete(NAMESPACES.of(namespace), uid=namespace["metadata"]["uid"])
    except KubeError as error:
        log.warning("delete the provider's empty namespace %s: %s", full_name(namespace), error)


def probe_namespaces(name: str, consumer_id: str) -> list[str]:
    """Return the names that a peering's probe namespace may have."""
    return [f"{PROBE}-{_probe_id(name, consumer_id)}-{n}" for n in range(PROBE_NAMESPACES)]


def _probe_id(name: str, consumer_id: str) -> str:
    return hashlib.sha256(f"{name} {consumer_id}".encode()).hexdigest()[:16]


async def _level_in(provider: Api, namespace: str) -> str:
    """Return `restricted` if the namespace refuses a pod that runs as root, or else `baseline`.

    Raises KubeError if Pod Security never judged the pod.
    """
    container = {"name": "probe", "image": "probe", "securityContext": {"runAsUser": 0}}
    pod = PODS.new({"name": PROBE}, spec={"containers": [container]})
    # Unlike a POST, an apply can be allowed for one name only.
    path, params = PODS.at(namespace, PROBE), {"fieldManager": "vk", "dryRun": "All"}
    deadline, backoff = time.monotonic() + ACCOUNT_WAIT, Backoff(0.05)
    while True:
        try:
            await provider.patch(path, pod, APPLY, params=params)
        except ApiError as error:
            if 'PodSecurity "restricted' in error.message:
                return "restricted"
            if "service account" in error.message and time.monotonic() < deadline:
                await backoff.wait()
                continue
            # A quota or a validating policy refuses only what Pod Security has let through.
            earlier = ("service account", "being terminated", "cannot create", "cannot patch")
            if error.status not in (400, 403, 422) or any(t in error.message for t in earlier):
                raise
        return "baseline"
