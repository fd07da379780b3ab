"""Gives a mapped namespace its limits and then vk its rights there, and takes both away again."""

import asyncio
from collections.abc import Callable

from vk.agent import guest_limits
from vk.agent.limits import Limits
from vk.agent.policies import Policies
from vk.agent.rules import Problem
from vk.kube.api import Api
from vk.kube.bindings import Bindings, role_ref, service_account
from vk.kube.cache import key_of
from vk.kube.controller import Controller
from vk.kube.resources import PODS, ROLE_BINDINGS, Json
from vk.node.usage import UNFINISHED
from vk.peering import layout
from vk.peering.names import Peering
from vk.peering.network import namespace_role
from vk.peering.terms import Terms

QUOTA_PATIENCE = 60.0  # Kubernetes looks for new kinds to count every 30 s.


class Grants:
    """The limits and RoleBindings of a peering's namespaces. Its methods raise KubeError."""

    def __init__(
        self, provider: Api, peering: Peering, *, network: bool, pod_ips: bool = False
    ) -> None:
        name, consumer = peering.remote_name, peering.remote_id
        self._provider = provider
        self._peering = peering
        self._pod_ips = pod_ips
        self._home = home = str(peering.remote_namespace)
        self._limits = Limits(provider, peering)
        self._policies = Policies(provider, peering, self._limits, self._requeue)
        self._role = f"vk:{name}:mapped:for:{consumer}"
        subjects = {self._role: service_account(home, f"vk-{name}")}
        # The bindings of releases that had no agent. The gateway's owns its slices, so the gateway
        # deletes that one itself, once it has given them their new owner.
        obsolete = [f"vk:{name}:for:{consumer}"]
        self._obsolete_gateway = f"vk:{name}:gateway:for:{consumer}"
        if network:
            gateway = service_account(home, f"vk-{name}-gateway")
            subjects[namespace_role(name, consumer)] = gateway
        else:
            obsolete.append(self._obsolete_gateway)
        self._labels = labels = layout.APP_LABELS | peering.labels
        self._bindings = Bindings(provider, subjects, labels, obsolete=obsolete, home=home)
        self._controllers: list[tuple[Controller, Callable[[str], bool]]] = []
        self._bindings.listen(self._changed)
        for cache in self._limits.caches.values():
            cache.listen(self._changed)

    def notify(self, controller: Controller, keeps: Callable[[str], bool]) -> None:
        """Have `controller` reconcile each namespace that it `keeps` when its grants change."""
        self._controllers.append((controller, keeps))

    def _changed(self, old: Json | None, new: Json | None) -> None:
        self._requeue(key_of(new or old or {})[0], 0.0)

    def _requeue(self, namespace: str, delay: float) -> None:
        """Queue the namespace with the controller that keeps it, unless it is the release's."""
        for controller, keeps in self._controllers:
            if namespace != self._home and keeps(namespace):
                controller.add((namespace,), delay)

    async def run(self) -> None:
        """Follow the limits and the bindings until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._bindings.run())
            group.create_task(self._policies.run())
            for cache in self._limits.caches.values():
                group.create_task(cache.run())

    async def synced(self) -> None:
        """Wait until the limits and the bindings have been listed once."""
        await self._bindings.synced()
        await self._policies.synced()
        for cache in self._limits.caches.values():
            await cache.synced.wait()

    def namespaces(self) -> set[str]:
        """Return the namespaces that have a limit or a binding, apart from the release's own."""
        parts = self._bindings, self._limits, self._policies
        return {name for part in parts for name in part.namespaces()} - {self._home}

    async def grant(self, namespace: str, terms: Terms) -> Problem | None:
        """Write the namespace's limits, and then its RoleBindings, so that no pod precedes a limit.

        Returns a problem, and binds nothing, until the limits are in force.
        """
        specs = guest_limits.specs(namespace, self._peering, terms, pod_ips=self._pod_ips)
        problem = await self._policies.ensure(namespace, specs)
        # A cache that lags may still show the limits of a deleted namespace of this name.
        bound = self._bindings.complete(namespace)
        if not await self._limits.in_force(namespace, specs, cached=bound):
            return Problem(
                "QuotaNotCounted",
                f"the provider has not counted what the quota of {namespace} limits",
                "Check --quota, and that the provider's controller-manager runs.",
                QUOTA_PATIENCE,
            )
        await self._bindings.ensure(namespace)
        return problem

    async def let_agent_list(self, namespace: str) -> None:
        """Give the agent itself the right to list all that a counterpart holds."""
        name = self._peering.remote_name
        role = f"vk:{name}:contents:for:{self._peering.remote_id}"
        binding = ROLE_BINDINGS.new(
            {"namespace": namespace, "name": role, "labels": self._labels},
            roleRef=role_ref(role),
            subjects=[service_account(self._home, layout.agent_name(name))],
        )
        await self._provider.apply(ROLE_BINDINGS.of(binding), binding)

    def forget(self, namespace: str) -> None:
        """Drop what is remembered of a namespace that is gone."""
        self._limits.forget(namespace)

    def has_bound(self, namespace: str) -> bool:
        """Whether the namespace has the agent's RoleBinding for vk, not an earlier release's."""
        return self._bindings.has(namespace, self._role)

    async def withdraw(self, namespace: str) -> bool:
        """Delete the namespace's bindings. Return whether it had any."""
        if namespace not in self._bindings.namespaces():
            return False
        await self._provider.delete(ROLE_BINDINGS.at(namespace, self._obsolete_gateway))
        await self._bindings.remove(namespace)
        return True

    async def lift_limits(self, namespace: str, *, own: bool) -> bool:
        """Delete the namespace's limits and return True, unless the peering has pods there.

        In one of the peering's `own` namespaces every pod counts, as a guest's need no labels.
        """
        if self._limits.exist_in(namespace) or namespace in self._policies.namespaces():
            query = {"fieldSelector": UNFINISHED, "limit": "1"}
            query |= {} if own else {"labelSelector": self._peering.selector}
            page = await self._provider.get(PODS.at(namespace), query)
            if page.get("items") or page["metadata"].get("continue"):
                return False
        await self._policies.remove(namespace)
        await self._limits.ensure(namespace, {})
        return True
