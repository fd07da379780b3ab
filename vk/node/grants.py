"""Keeps the peering's RoleBindings in each offloaded namespace of the consumer.

It acts as the node. The policy in charts/vk/consumer/node.yaml holds the node to these namespaces,
roles and subjects. It polls for the namespaces that do not exist.
"""

import asyncio
import time

from vk.errors import listed
from vk.kube.api import Api
from vk.kube.bindings import Bindings, service_account, user
from vk.kube.controller import Controller, Keys, WorkKey
from vk.kube.errors import ApiError
from vk.kube.resources import NAMESPACES, PODS
from vk.kube.status import deleting
from vk.peering import remedies
from vk.peering.conditions import Conditions, Type
from vk.peering.dynamic import State
from vk.peering.live import LiveOptions
from vk.peering.names import PEERING_LABEL, autonomy_user, node_user
from vk.peering.rights import role_name

WORKERS = 2  # Each key is a namespace, so the queue runs up to eight times as many.
# Helm writes the options before the roles and the policy, and a changed policy takes a second to
# apply. So for this long a refusal is no fault, and the write is tried again at short intervals.
SETTLING_SECONDS = 10.0
SETTLING_RETRY = 0.3
REFUSED_RETRY = 2.0  # Short, as a command that has restored a role waits for the next try.
RETRIES_PER_SECOND = 100  # Of all namespaces together.
ABSENT_INTERVAL = 1.0  # How often vk looks whether a missing namespace has been made.
ABSENT_POLLS_PER_SECOND = 20  # Of all namespaces together. Low, as this can go on for ever.
PODS_INTERVAL = 5.0  # How often a namespace that has left is checked for its last pods.


class Grants:
    """The controller of the node's RoleBindings. Only the leader runs it.

    `gateway_namespace` is that of the gateway's ServiceAccount, or None without --network.
    """

    def __init__(
        self,
        api: Api,
        name: str,
        live: LiveOptions,
        conditions: Conditions,
        gateway_namespace: str | None,
        *,
        installed: bool = True,
    ) -> None:
        self.leading = False
        self._api = api
        self._name = name
        self._live = live
        self._conditions = conditions
        self._remedy = f"{remedies.repair(name, installed=installed)}."
        role = role_name(name)
        self._autonomy = f"{role}:offloaded:autonomy"
        subjects = {self._autonomy: user(autonomy_user(name))}
        if live.options.volumes:
            subjects[f"{role}:offloaded:volumes"] = user(node_user(name))
        obsolete = [f"{role}:autonomy", f"{role}:volumes"]
        if gateway_namespace:
            gateway = service_account(gateway_namespace, f"vk-{name}-gateway")
            subjects[f"{role}:offloaded:gateway"] = gateway
        else:  # A gateway deletes its old binding itself, once that owns no EndpointSlice.
            obsolete.append(f"{role}:gateway")
        self._bindings = Bindings(api, subjects, {PEERING_LABEL: name}, obsolete=obsolete)
        self._wanted: set[str] = set()  # The namespaces that should have the bindings.
        self._absent: set[str] = set()  # Offloaded namespaces that are missing or terminating.
        self._lacking: dict[str, float] = {}  # Since when each namespace has lacked a binding.
        self._refusals: dict[str, str] = {}  # By namespace, once it has had time to settle.
        self._controller = Controller("grants", self._reconcile, self._all_keys, self, WORKERS)
        self._controller.watch(self._bindings, lambda key, *_: [key[:1]])
        live.listen(self._resync)

    async def run(self) -> None:
        """Keep the bindings until cancelled."""
        self._conditions.waiting(Type.GRANTS, "Starting", "vk is listing its RoleBindings")
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._bindings.run())
                listing = group.create_task(self._bindings.synced())
                while not (await asyncio.wait([listing], timeout=1.0))[0]:
                    if self._bindings.forbidden:
                        problem = "the node lacks the rights to keep its RoleBindings"
                        self._conditions.failed(Type.GRANTS, "Forbidden", problem, self._remedy)
                self.leading = True
                self._resync()
                await self._controller.run()
        finally:
            self.leading = False

    def _all_keys(self) -> Keys:
        """Return each namespace that is offloaded, has a binding, or was noted as lacking one."""
        names = {*self._wanted, *self._bindings.namespaces()}
        return [(each,) for each in names.union(self._lacking, self._absent)]

    def _resync(self) -> None:
        """Queue every namespace. The condition changes at once, as a command may be reading it."""
        # A labelled namespace is bound while its counterpart is made, ahead of its first pod.
        counterparts = self._live.counterparts.counterparts
        labelled = (each.namespace for each in counterparts if each.state is State.LABELLED)
        self._wanted = {*self._live.named, *labelled}
        if self.leading:
            for namespace in self._wanted:
                self._note(namespace)
            self._report()
            self._controller.resync()

    def _note(self, namespace: str) -> None:
        """Record whether the namespace should have a binding that it lacks."""
        is_wanted = namespace in self._wanted and namespace not in self._absent
        if is_wanted and not self._bindings.complete(namespace):
            self._lacking.setdefault(namespace, time.monotonic())
        else:
            self._lacking.pop(namespace, None)
            self._refusals.pop(namespace, None)

    async def _reconcile(self, key: WorkKey) -> None:
        """Create an offloaded namespace's RoleBindings, or delete those of any other namespace."""
        (namespace,) = key
        try:
            if namespace in self._wanted:
                await self._bind(namespace)
            else:
                self._absent.discard(namespace)
                # One that has lost its label keeps what it has for its last pods, and gets no more.
                if namespace not in self._live.namespaces:
                    await self._unbind(namespace)
        finally:
            self._note(namespace)
            self._report()

    async def _bind(self, namespace: str) -> None:
        """Make the namespace's bindings. If it is missing or the consumer refuses, try later."""
        try:
            if self._bindings.complete(namespace) or await self._exists(namespace):
                self._absent.discard(namespace)
                await self._bindings.ensure(namespace)
            else:
                self._absent.add(namespace)
                delay = max(ABSENT_INTERVAL, len(self._absent) / ABSENT_POLLS_PER_SECOND)
                self._controller.add((namespace,), delay)
        except ApiError as error:
            self._note(namespace)
            if namespace not in self._lacking:
                raise
            settling = time.monotonic() - self._lacking[namespace] < SETTLING_SECONDS
            if not settling:
                self._refusals[namespace] = error.message.rstrip(".")
            delay = SETTLING_RETRY if settling else REFUSED_RETRY
            self._controller.add((namespace,), max(delay, len(self._lacking) / RETRIES_PER_SECOND))

    async def _exists(self, namespace: str) -> bool:
        """Ask the consumer whether the namespace exists and is not being deleted."""
        found = await self._api.find(NAMESPACES.named(namespace))
        return found is not None and not deleting(found)

    async def _unbind(self, namespace: str) -> None:
        """Delete the bindings of a namespace that has left. Autonomy's stays for its last pods."""
        keep = []
        if self._bindings.has(namespace, self._autonomy):
            query = {"fieldSelector": f"spec.nodeName={self._name}"}
            if await self._api.items(PODS.at(namespace), query):
                keep.append(self._autonomy)
                self._controller.add((namespace,), PODS_INTERVAL)
        await self._bindings.remove(namespace, keep)

    def _report(self) -> None:
        """Set the grants' condition: refused, still binding, or ready."""
        if self._refusals:
            names = sorted(self._refusals)
            problem = f"vk cannot bind its roles in {listed(names)}: {self._refusals[names[0]]}"
            self._conditions.failed(Type.GRANTS, "Refused", problem, self._remedy)
        elif self._lacking:
            message = "vk is binding its roles in the offloaded namespaces"
            self._conditions.waiting(Type.GRANTS, "Binding", message)
        else:
            self._conditions.ok(Type.GRANTS)
