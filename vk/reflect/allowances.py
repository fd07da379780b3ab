"""Deletes those of the gateway's NetworkPolicies that have outlived the policy that they were for.

Such an allowance would isolate pods that the consumer's own policies leave open. The gateway
removes it too, but may not be running. An owner reference cannot do this job, as a policy may be
narrowed, and as Kubernetes waits for all of an object's owners to go.
"""

from collections.abc import Callable, Iterable

from vk.copies.view import View
from vk.kube.cache import Cache, Key
from vk.kube.controller import Controller, Keys
from vk.kube.resources import Json
from vk.peering.network import gateway_name
from vk.policies import spec
from vk.policies.selectors import constraints
from vk.policies.spec import NETWORK_POLICIES, Policy

DELAY = 1.0  # A gateway that runs is quicker.


def strays(stored: list[Json], peering: str) -> list[Json]:
    """Return the allowances, among a namespace's policies, that select pods as no other does."""

    def scopes(policies: Iterable[Policy]) -> set[object]:
        return {(each.direction, frozenset(constraints(each.selector))) for each in policies}

    prefix = f"{gateway_name(peering)}."
    allowances = [each for each in stored if each["metadata"]["name"].startswith(prefix)]
    isolated = scopes(spec.parse_all(stored)) if allowances else set()
    return [each for each in allowances if not scopes(spec.parse("", each["spec"])) <= isolated]


def controller(view: View, policies: Cache, stored_in: Callable[[str], list[Json]]) -> Controller:
    """Return the controller that deletes the strays. `stored_in` reads a namespace's policies."""

    async def reconcile(key: tuple[str]) -> None:
        await policies.synced.wait()
        for each in strays(stored_in(key[0]), view.peering.name):
            await view.consumer.delete(NETWORK_POLICIES.of(each), uid=each["metadata"]["uid"])

    def all_keys() -> Keys:
        return {key[:1] for key in policies.keys()}  # noqa: SIM118

    def changed(key: Key, old: Json | None, new: Json | None) -> Keys:
        yield key[:1]

    made = Controller("allowances", reconcile, all_keys, view, workers=1)
    made.watch(policies, changed, DELAY)
    return made
