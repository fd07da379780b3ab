"""Keeps the NetworkPolicies that vk asks for in each mapped namespace."""

import asyncio
import time
from collections.abc import Callable, Mapping

from vk.agent.limits import Limits
from vk.agent.rules import Problem
from vk.kube.api import Api
from vk.kube.bindings import Bindings, service_account
from vk.kube.cache import Cache, key_of
from vk.kube.errors import KubeError
from vk.kube.resources import CONFIG_MAPS, Json, Resource
from vk.node.usage import key_metadata
from vk.peering import layout, remedies
from vk.peering.names import Peering
from vk.policies import requests
from vk.policies.spec import NETWORK_POLICIES

# The agent has this right by namespace, and a watch in each would cost too much memory. So it looks
# for edited and deleted policies at this interval, or less often if there are many namespaces.
RECHECK = 5.0
RECHECKS_PER_SECOND = 5
RETRY = 0.2  # A new binding takes a moment to count.
PATIENCE = 15.0

Specs = Mapping[Resource, Json]


class Policies:
    """Writes the policies, with a right that the agent binds only where vk has asked for any.

    `requeue(namespace, delay)` has the namespace reconciled again.
    """

    def __init__(
        self, provider: Api, peering: Peering, limits: Limits, requeue: Callable[[str, float], None]
    ) -> None:
        self._provider = provider
        self._peering = peering
        self._limits = limits
        self._name = requests.config_map_name(peering)
        self._asked = Cache(provider, CONFIG_MAPS, fields=f"metadata.name={self._name}", trim=_trim)
        role = f"vk:{peering.remote_name}:mapped:policies:for:{peering.remote_id}"
        agent = service_account(
            str(peering.remote_namespace), layout.agent_name(peering.remote_name)
        )
        self._bindings = Bindings(provider, {role: agent}, layout.APP_LABELS | peering.labels)
        self._failing_since: dict[str, float] = {}
        self._requeue = requeue
        self._asked.listen(lambda old, new: requeue(key_of(new or old or {})[0], 0.0))

    async def run(self) -> None:
        """Follow vk's requests and the agent's bindings until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._asked.run())
            group.create_task(self._bindings.run())

    async def synced(self) -> None:
        await self._asked.synced.wait()
        await self._bindings.synced()

    def namespaces(self) -> set[str]:
        """Return the namespaces that may have some of the policies."""
        return self._bindings.namespaces()

    async def ensure(self, namespace: str, limits: Specs) -> Problem | None:
        """Write the namespace's policies and, at the right moment among them, its `limits`.

        The limits are written even if the policies cannot be. Raises KubeError if they cannot.
        """
        request, terms = self._asked.get((namespace, self._name)), limits.get(NETWORK_POLICIES)

        async def set_terms(replaced: bool) -> None:
            isolating = {key: terms[key] for key in ("podSelector", "policyTypes")} if terms else {}
            specs = {**limits, NETWORK_POLICIES: isolating} if replaced and terms else limits
            await self._limits.ensure(namespace, specs)

        if (not request or request["empty"]) and namespace not in self.namespaces():
            await set_terms(False)
            return None
        try:
            await self._bindings.ensure(namespace)
            if not await requests.write(self._provider, self._peering, namespace, terms, set_terms):
                await self._bindings.remove(namespace)
        except KubeError as error:
            await set_terms(self._limits.only_isolates(namespace))
            return self._failed(namespace, error)
        self._failing_since.pop(namespace, None)
        self._requeue(namespace, max(RECHECK, len(self._asked) / RECHECKS_PER_SECOND))
        return None

    def _failed(self, namespace: str, error: KubeError) -> Problem:
        """Queue the namespace again, and return the problem to report."""
        lasted = time.monotonic() - self._failing_since.setdefault(namespace, time.monotonic())
        self._requeue(namespace, min(RECHECK, max(RETRY, lasted)))
        return Problem(
            "PoliciesNotWritten",
            f"cannot write the NetworkPolicies of the provider's namespace {namespace}: "
            f"{str(error).rstrip('.')}",
            "If a role or a policy of vk's is missing: "
            f"{remedies.repair(self._peering.name, installed=True)}.",
            PATIENCE,
        )

    async def remove(self, namespace: str) -> None:
        """Delete the namespace's policies, and then the right to write them. Raises KubeError."""
        self._failing_since.pop(namespace, None)
        if namespace in self.namespaces():
            await requests.remove(self._provider, self._peering, namespace)
            await self._bindings.remove(namespace)


def _trim(config_map: Json) -> Json:
    return {"metadata": key_metadata(config_map), "empty": requests.is_empty(config_map)}
