"""The ConfigMap in which vk asks for a namespace's policies, and the writing of those policies.

vk cannot write a NetworkPolicy in the provider. It puts the translated policies in one ConfigMap of
the mapped namespace. The agent, or `vk run` with its user's rights, narrows and writes them, and
then lists on that ConfigMap which are in force. A guest can write anything there.

A missing ConfigMap says nothing about what vk wants, so it is restored from the written policies.
To have those deleted, vk asks for an empty list.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from vk.copies import marks
from vk.copies.references import POLICIES_PREFIX
from vk.errors import brief
from vk.kube.api import APPLY, Api
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, Json
from vk.peering.layout import APP_LABELS, annotations_of
from vk.peering.names import Peering
from vk.policies import narrowing, overrides, selectors, spec
from vk.policies.narrowing import Narrowed
from vk.policies.overrides import Override
from vk.policies.selectors import NAMESPACE_NAME, Constraints, Selector
from vk.policies.spec import NETWORK_POLICIES, Policy

KEY = "policies"
MAX_BYTES = 1_000_000  # A ConfigMap holds 1 MiB.
REFUSALS = (400, 403, 413, 422)  # The statuses of a write that would fail again.
# Annotations on the ConfigMap, from whoever writes the policies.
IN_FORCE = "vk/in-force"  # The `version` of each, with spaces between them.
PROBLEM = "vk/problem"  # Why some are not, as a clause.
OVERRIDES = "vk/overrides"  # A JSON list of `Override`.
HELD = "NetworkPolicyNotInForce"  # The reason of a pod that waits for one.


def config_map_name(peering: Peering) -> str:
    """Return the ConfigMap's name, which no other peering of the provider has."""
    return f"{POLICIES_PREFIX}{peering.remote_name}.id{peering.remote_id}".rstrip("-")


def content(policies: Sequence[Policy]) -> Json:
    """Return the fields of the ConfigMap that asks for these policies."""
    return {"data": {KEY: msgspec.json.encode(policies, order="deterministic").decode()}}


def fits(policies: Sequence[Policy]) -> bool:
    """Whether vk can ask for these policies in one ConfigMap."""
    return not spec.too_large(policies) and len(msgspec.json.encode(policies)) <= MAX_BYTES


def version(policy: Policy) -> str:
    """Return a digest that changes with anything in the policy."""
    return marks.digest(msgspec.to_builtins(policy))[:12]


def in_force(config_map: Json | None) -> set[str]:
    """Return the versions of the policies that have been written in the ConfigMap's namespace."""
    return set(annotations_of(config_map).get(IN_FORCE, "").split())


def overrides_in(config_map: Json | None) -> list[Override]:
    """Return what the provider's own policies allow in the ConfigMap's namespace."""
    try:
        listed = annotations_of(config_map).get(OVERRIDES, "[]")
        return msgspec.json.decode(listed, type=list[Override])
    except msgspec.DecodeError:
        return [Override("unreadable", each) for each in spec.DIRECTIONS]


def is_empty(config_map: Json) -> bool:
    """Whether the ConfigMap says that its namespace has no policy."""
    return bool(config_map.get("data") == content([])["data"])


def asked_in(config_map: Json) -> list[Policy]:
    """Return the policies that the ConfigMap asks for. If they cannot be read, a deny-all."""
    try:
        policies = msgspec.json.decode(config_map["data"][KEY], type=list[Policy])
    except (KeyError, msgspec.DecodeError):
        return spec.deny_all("unreadable")
    return spec.deny_all("too-large") if spec.too_large(policies) else policies


async def write(
    api: Api,
    peering: Peering,
    namespace: str,
    terms: Json | None = None,
    set_terms: Callable[[bool], Awaitable[None]] | None = None,
) -> bool:
    """Give a mapped namespace the policies that its ConfigMap asks for. Raises KubeError.

    Returns whether it asks for any.

    For a guest, `terms` is the spec of the terms' policy, and `set_terms(replaced)` writes that
    policy: with no rules if `replaced`. New allowances come before that and old ones go after it,
    so that no traffic which both allow is cut.
    """
    path = CONFIG_MAPS.at(namespace, config_map_name(peering))
    config_map = await api.find(path)
    own, others = await _stored(api, peering, namespace)
    if config_map:
        asked = asked_in(config_map)
    else:
        asked = await _restore(api, peering, namespace, own) if own else []
    wanted = Narrowed()
    if asked and terms:
        allowed = spec.parse("terms", terms)
        wanted = await asyncio.to_thread(narrowing.for_guest, namespace, asked, allowed)
    elif asked:
        wanted = narrowing.beside_providers(asked, others, Selector(peering.labels))
    problem, versions = wanted.problem, set() if wanted.problem else set(map(version, asked))
    for policy, source in wanted.policies:
        name = _prefix(peering) + policy.name
        try:
            if own.get(name) != [msgspec.structs.replace(policy, name=name)]:
                await _put(api, peering, namespace, name, policy)
        except ApiError as error:
            # No policy of a guest's may keep the others from being narrowed to new terms.
            if not terms and error.status not in REFUSALS:
                raise
            problem = f"the provider refused {name}: {error.message}"
            versions -= {version(source)} if source else versions
            if terms:  # What is there may allow more than the terms now do, so it is deleted.
                continue
        own.pop(name, None)
    if set_terms:
        await set_terms(bool(asked))
    for name in own:
        await api.delete(NETWORK_POLICIES.at(namespace, name))
    answer = {IN_FORCE: " ".join(sorted(versions)), PROBLEM: brief(problem)}
    found = await _overrides(api, peering, namespace, asked, others) if asked and others else []
    answer[OVERRIDES] = msgspec.json.encode(found, order="deterministic").decode()
    if config_map and not answer.items() <= annotations_of(config_map).items():
        unchanged = {"uid": config_map["metadata"]["uid"]}
        await api.patch(path, {"metadata": unchanged | {"annotations": answer}})
    return bool(asked)


async def _restore(
    api: Api, peering: Peering, namespace: str, own: dict[str, list[Policy]]
) -> list[Policy]:
    """Write a deleted ConfigMap again from the policies `own`, and return what it asks for.

    If the provider refuses it, that is a deny-all. Raises KubeError, also if vk was quicker.
    """
    asked = narrowing.asked_for(
        msgspec.structs.replace(each, name=name.removeprefix(_prefix(peering)))
        for name, policies in own.items()
        for each in policies
    )
    if asked and not fits(asked):
        asked = spec.deny_all("too-large")
    metadata = {"namespace": namespace, "name": config_map_name(peering), "labels": peering.labels}
    restored = CONFIG_MAPS.new(metadata) | content(asked)
    try:  # RBAC can limit an apply to one name, unlike a create. Unforced, it overwrites nothing.
        await api.patch(CONFIG_MAPS.of(restored), restored, APPLY, params={"fieldManager": "agent"})
    except ApiError as error:
        if error.status not in REFUSALS:
            raise
        return spec.deny_all("not-restored")
    return asked


async def _overrides(
    api: Api, peering: Peering, namespace: str, asked: list[Policy], others: list[Policy]
) -> list[Override]:
    """Return where the provider's policies `others` allow more than those that are asked for."""
    mapped = {namespace, *peering.namespaces.values()}

    async def matching(selector: Constraints) -> set[str]:
        if all(each.key == NAMESPACE_NAME for each in selector):
            return {n for n in mapped if selectors.satisfied(selector, {NAMESPACE_NAME: n})}
        listed = await api.items(NAMESPACES.at(), {"labelSelector": selectors.as_query(selector)})
        return mapped.intersection(each["metadata"]["name"] for each in listed)

    known = {e: await matching(e) for e in overrides.namespace_selectors(namespace, others)}
    return await asyncio.to_thread(overrides.find, namespace, asked, others, peering.labels, known)


async def remove(api: Api, peering: Peering, namespace: str) -> None:
    """Delete the policies that `write` has made in the namespace. Raises KubeError."""
    own, _ = await _stored(api, peering, namespace)
    for name in own:
        await api.delete(NETWORK_POLICIES.at(namespace, name))


def _prefix(peering: Peering) -> str:
    """Return how the names of the written policies begin. The chart's guard has it too."""
    return f"vk-{peering.remote_name}."


async def _stored(
    api: Api, peering: Peering, namespace: str
) -> tuple[dict[str, list[Policy]], list[Policy]]:
    """List the namespace's policies: those that `write` made, by name, and the provider's own."""
    own, others = {}, []
    async for page in api.pages(NETWORK_POLICIES.at(namespace)):
        for each in page["items"] or []:
            name = each["metadata"]["name"]
            if name.startswith(_prefix(peering)):
                own[name] = spec.parse(name, each["spec"])
            elif not peering.owns(each) and name != f"vk-{peering.remote_name}":  # The terms.
                others += spec.parse(name, each["spec"])
    return own, others


async def _put(api: Api, peering: Peering, namespace: str, name: str, policy: Policy) -> None:
    """Create the NetworkPolicy, or replace it: an apply would leave what an edit has added."""
    metadata = {"namespace": namespace, "name": name, "labels": APP_LABELS | peering.labels}
    wanted = NETWORK_POLICIES.new(metadata, spec=policy.spec())
    try:
        await api.create(NETWORK_POLICIES.at(namespace), wanted)
    except ApiError as error:
        if error.status != 409:
            raise
        await api.replace(NETWORK_POLICIES.of(wanted), wanted)
