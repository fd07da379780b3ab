"""Decides on pods, claims and endpoints, and asks the clusters what the rules need to know."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.cache import Key
from vk.kube.errors import KubeError
from vk.kube.resources import STATEFUL_SETS, Json
from vk.peering.live import LiveOptions
from vk.webhook import endpoints, rules
from vk.webhook.trials import NotReady, Provider, Trials, stand_in

# How long a review waits for a cluster, or for vk's rights in a new namespace. The API server
# waits 5 s for the review.
PATIENCE = 3.0
FIRST_RETRY = 0.1
LISTS_AT_ONCE = 4  # Any pod can call the webhook, and must not flood the consumer through it.

T = TypeVar("T")
Review = Callable[
    [Json, str], Awaitable[list[Json]]
]  # From an object and its namespace to a patch.


class Reviews:
    """The reviews of the node `name`. `by_path` has each under the path that the chart names."""

    def __init__(self, name: str, consumer: Api, live: LiveOptions) -> None:
        self._name = name
        self._consumer = consumer
        self._live = live
        self._trials: Trials | None = None
        self._is_on_node: Callable[[Key], bool] = lambda _: False
        self._listing = asyncio.Semaphore(LISTS_AT_ONCE)
        self.by_path: dict[str, Review] = {
            "/always": self._always,
            "/overflow": self._overflow,
            "/claims": self._claim,
            "/endpoints": self._endpoints,
        }

    def joined(self, provider: Provider, is_on_node: Callable[[Key], bool]) -> None:
        """From now on, try pods in the provider before they may overflow."""
        self._trials, self._is_on_node = Trials(provider, self._live), is_on_node

    async def _endpoints(self, obj: Json, namespace: str) -> list[Json]:
        def is_offloaded(pod: str) -> bool:
            return self._is_on_node((namespace, pod))

        return endpoints.corrections(obj, self._name, is_offloaded, self._live.blocks)

    async def _always(self, pod: Json, namespace: str) -> list[Json]:
        return rules.always(pod, self._name, volumes=self._live.options.volumes)

    async def _overflow(self, pod: Json, namespace: str) -> list[Json]:
        """Let the pod overflow, unless the provider is known to refuse it."""
        if not rules.may_overflow(pod):
            return []
        if trials := self._trials:
            tried = stand_in(pod, namespace)
            try:
                refusal = await _patiently(lambda: trials.refusal(tried))
            except TimeoutError:
                refusal = trials.give_up(tried)
            if refusal:
                return rules.keep_off(pod, self._name, refusal)
        return rules.overflow(pod, self._name)

    async def _claim(self, claim: Json, namespace: str) -> list[Json]:
        """Give a claim that names no class the peering's, unless its pods run elsewhere."""

        async def stateful_sets() -> list[Json]:
            async with self._listing:
                return await self._consumer.items(STATEFUL_SETS.at(namespace))

        try:
            found = await _patiently(stateful_sets) if rules.may_be_of_a_stateful_set(claim) else []
        except TimeoutError:
            found = []
        if any(rules.is_for_pods_elsewhere(claim, each, self._name) for each in found):
            return []
        return rules.with_class(self._name)


async def _patiently(ask: Callable[[], Awaitable[T]]) -> T:
    """Repeat `ask` until a cluster answers it. Raises TimeoutError after PATIENCE."""
    backoff = Backoff(FIRST_RETRY)
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                return await ask()
            except (NotReady, KubeError):
                await backoff.wait()
