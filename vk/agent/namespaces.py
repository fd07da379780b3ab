"""The controller of the mapped namespaces. It makes them, and never deletes one."""

import asyncio
import logging
import time

from vk.agent import rules
from vk.agent.grants import Grants
from vk.agent.pod_security import DefaultLevel, UnknownLevel
from vk.agent.rules import Problem
from vk.errors import VkError, listed
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.cache import Cache, Key
from vk.kube.controller import Controller, Keys
from vk.kube.resources import NAMESPACES, Json
from vk.kube.status import deleting
from vk.node.usage import key_metadata
from vk.peering import dynamic, remedies
from vk.peering.conditions import Condition, Conditions, Type
from vk.peering.layout import annotations_of
from vk.peering.live import LiveOptions
from vk.peering.names import Peering
from vk.peering.terms import Terms

log = logging.getLogger(__name__)

WORKERS = 2  # Each key is a namespace, so the queue runs up to eight times as many.
RECHECK = 5.0  # For what no watch announces.
# Helm changes the options before the agent's rights and its policy, so it is refused at first.
ERROR_PATIENCE = 15.0
EARLY_RETRY = 0.3  # During that time.
DELETION_PATIENCE = 90.0  # A namespace waits for its pods' grace periods.


class NamespaceWriter:
    """Creates a mapped namespace, or corrects its labels. One that was there before stays as is.

    `no_release` is for `vk run`, which stores no options: a level that an earlier run's
    --pod-security has left on the namespace no longer holds.
    """

    def __init__(self, provider: Api, peering: Peering, *, no_release: bool) -> None:
        self._provider = provider
        self._peering = peering
        self._no_release = no_release
        self._default = DefaultLevel(provider, peering)

    async def write(
        self,
        name: str,
        found: Json | None,
        chosen: str | None,
        terms: Terms,
        place: dynamic.Counterpart | None = None,
    ) -> Problem | None:
        """Create the namespace if `found` is None, or else correct it. Raises VkError.

        `chosen` is the option podSecurity, and `place` is given for a counterpart. Returns a
        problem if the namespace has to be waited for.
        """
        api, peering = self._provider, self._peering
        if found is None and name in terms.existing_namespaces:
            # With vk's labels, all that its admin then put there would count as the guest's.
            return Problem(
                "Missing",
                f"the provider's namespace {name} is missing, and the terms say that it is the "
                "provider's own",
                "Make it again, or run `vk invite` again to have vk make one (with Helm alone, "
                "take it out of invitation.existingNamespaces).",
            )
        if found is None:
            level = chosen or await self._default.find()
            new = rules.manifest(name, peering, level, chosen=bool(chosen), place=place)
            await api.create(NAMESPACES.at(), new)
            log.info("created the provider's namespace %s, at the level %s", name, level)
        elif deleting(found):
            return Problem(
                "Terminating",
                f"the provider's namespace {name} is still being deleted",
                f"`kubectl describe namespace {name}` there says what holds it.",
                DELETION_PATIENCE,
            )
        elif rules.is_own(found, peering, terms):
            if self._no_release and rules.STORED_LEVEL in annotations_of(found):
                found = await self._patch(found, {"annotations": rules.without_stored_level()})
            level = chosen or rules.least_level(found) or await self._default.find()
            if changes := rules.corrections(found, peering, level, chosen=bool(chosen)):
                await self._patch(found, changes)
        return None

    async def _patch(self, namespace: Json, metadata: Json) -> Json:
        """Patch the namespace's metadata. Fails if the namespace has changed since it was read."""
        unchanged = {"resourceVersion": namespace["metadata"]["resourceVersion"]}
        patch = {"metadata": metadata | unchanged}
        return await self._provider.patch(NAMESPACES.of(namespace), patch)


class Namespaces:
    """Reconciles each namespace, and reports NamespacesReady. `vk run` has no `grants`."""

    leading = True  # Replicas write the same things, so they need no Lease.

    def __init__(
        self,
        provider: Api,
        peering: Peering,
        live: LiveOptions,
        conditions: Conditions,
        grants: Grants | None = None,
    ) -> None:
        self.observed: str | None = None  # The last options for which each namespace was tried.
        self._provider = provider
        self._peering = peering
        self._live = live
        self._conditions = conditions
        self._grants = grants
        self._writer = NamespaceWriter(provider, peering, no_release=grants is None)
        self._mapped = set(peering.namespaces.values())
        self._untried: set[str] | None = None  # With the present options. None until `run`.
        self._changed_at = 0.0  # When the options last changed.
        self._problems: dict[str, tuple[Problem, float]] = {}  # Each with the time that it began.
        # It only sets off a reconcile. The user of `vk run` may have no right to it.
        self._cache = Cache(provider, NAMESPACES, trim=_trim, optional=grants is None)
        self._controller = Controller("namespaces", self._reconcile, self._keys, self, WORKERS)
        self._controller.watch(self._cache, self._namespace_changed)
        if grants:
            grants.notify(self._controller, lambda name: not self._is_counterpart(name))

    async def run(self) -> None:
        """Keep the mapped namespaces until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._cache.run())
            if self._grants:
                group.create_task(self._grants.run())
                await self._grants.synced()
            self._live.listen(self._options_changed)
            self._options_changed()
            await self._controller.run()

    def _keys(self) -> Keys:
        """Return the keys of the namespaces that are yet to be tried under the current options."""
        return [(name,) for name in self._untried or ()]

    def _is_counterpart(self, name: str) -> bool:
        """Whether the namespace is left to the controller in counterparts.py."""
        is_named_so = dynamic.is_counterpart_name(self._peering.remote_name, name)
        return (
            is_named_so and name not in self._mapped and bool(self._live.options.dynamic_namespaces)
        )

    def _namespace_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Yield the key of a changed namespace, if the namespace is mapped."""
        if key[1] in self._mapped:
            yield (key[1],)

    def _options_changed(self) -> None:
        """Queue each namespace that is mapped, was mapped, or still has a limit or a binding."""
        before, self._mapped = self._mapped, set(self._peering.namespaces.values())
        granted = self._grants.namespaces() if self._grants else set()
        self._changed_at = time.monotonic()
        self._untried = before | self._mapped | granted
        self._controller.resync()
        self._report()

    async def _reconcile(self, key: tuple[str]) -> None:
        """Set up a mapped namespace, or withdraw vk from an unmapped one. Never delete either."""
        (name,), version = key, self._live.version
        try:
            problem = await (self._serve(name) if name in self._mapped else self._leave(name))
        except VkError as error:
            self._record(name, version, self._problem_from(name, error))
            if time.monotonic() - self._changed_at > ERROR_PATIENCE:
                raise
            self._controller.add(key, EARLY_RETRY)
            return
        self._record(name, version, problem)
        if (problem and problem.patience) or (self._cache.forbidden and name in self._mapped):
            self._controller.add(key, RECHECK)

    async def _serve(self, name: str) -> Problem | None:
        """Make a mapped namespace ready for pods. Return why it is not ready, if so."""
        found = await self._provider.find(NAMESPACES.named(name))
        chosen, terms = self._live.options.pod_security, self._live.options.invitation
        if found and not deleting(found) and (why := rules.refusal(found, self._peering, terms)):
            # What an earlier release granted stays, so that an upgrade cuts off no running pod.
            if self._grants and self._grants.has_bound(name):
                await self._grants.withdraw(name)
            return why
        problem = await self._writer.write(name, found, chosen, terms)
        return await self._grants.grant(name, terms) if self._grants and not problem else problem

    async def _leave(self, name: str) -> Problem | None:
        """Withdraw from a namespace that is no longer mapped: the rights now, the limits later."""
        if not self._grants or self._is_counterpart(name):
            return None
        found = await self._provider.find(NAMESPACES.named(name))
        own = found is not None and self._peering.owns(found)
        if await self._grants.withdraw(name) or not await self._grants.lift_limits(name, own=own):
            self._controller.add((name,), RECHECK)
        return None

    def _problem_from(self, name: str, error: VkError) -> Problem:
        if isinstance(error, UnknownLevel):
            return Problem("UnknownLevel", error.problem, error.remedy, ERROR_PATIENCE)
        repair = remedies.repair(self._peering.name, installed=self._grants is not None)
        return Problem(
            "RequestFailed",
            f"cannot keep the provider's namespace {name}: {str(error).rstrip('.')}",
            f"If a role or a policy of vk's is missing: {repair}.",
            ERROR_PATIENCE,
        )

    def _record(self, name: str, version: str, problem: Problem | None) -> None:
        """Store the outcome of a reconcile under the options `version`, and report it."""
        earlier = self._problems.pop(name, None)
        if problem:
            goes_on = earlier and earlier[0].reason == problem.reason
            self._problems[name] = problem, earlier[1] if earlier and goes_on else time.monotonic()
        if self._untried and version == self._live.version:
            self._untried.discard(name)
        self._report()

    def _report(self) -> None:
        """Set NamespacesReady, and `observed` once each namespace has been tried."""
        now = time.monotonic()
        aged = {name: (problem, now - since) for name, (problem, since) in self._problems.items()}
        self._conditions.set(condition_of(aged))
        if not self._untried:
            self.observed = self._live.version


def condition_of(problems: dict[str, tuple[Problem, float]]) -> Condition:
    """Return NamespacesReady, from each namespace's problem and the seconds that it has lasted."""
    if not problems:
        return Condition(Type.NAMESPACES, True)
    passing = {name: age < problem.patience for name, (problem, age) in problems.items()}
    first, *others = sorted(problems, key=lambda name: (passing[name], name))
    reason, message, remedy, _ = problems[first][0]
    message += f" (not ready either: {listed(others)})" if others else ""
    return Condition(Type.NAMESPACES, False, reason, message, remedy, passing[first])


def _trim(namespace: Json) -> Json:
    return {"metadata": key_metadata(namespace)}


async def keep(provider: Api, peering: Peering, live: LiveOptions, conditions: Conditions) -> None:
    """For `vk run`: keep the mapped namespaces and their levels until cancelled."""
    await Namespaces(provider, peering, live, conditions).run()


async def ensure(provider: Api, peering: Peering, pod_security: str | None) -> None:
    """For `vk run`: make the mapped namespaces and set their levels, once. Raises VkError."""
    writer, terms = NamespaceWriter(provider, peering, no_release=True), Terms()

    async def one(name: str) -> None:
        found = await provider.find(NAMESPACES.named(name))
        refused = rules.refusal(found, peering, terms) if found else None
        if problem := refused or await writer.write(name, found, pod_security, terms):
            raise VkError(f"{problem.message}. {problem.remedy}")

    await parallel.each(one, peering.namespaces.values())
