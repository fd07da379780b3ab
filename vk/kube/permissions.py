"""Asking a cluster which permissions the caller lacks, as `kubectl auth can-i` does."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vk.errors import VkError, listed
from vk.kube import cluster, parallel
from vk.kube.api import Api
from vk.kube.resources import ACCESS_REVIEWS, SELF_ACCESS_REVIEWS, Json, Resource

RULES_REVIEWS = Resource(
    "authorization.k8s.io/v1", "SelfSubjectRulesReview", "selfsubjectrulesreviews"
)


class Right(NamedTuple):
    verb: str
    group: str
    resource: str  # With its subresource, as in pods/log.
    name: str  # Empty for every name.

    def __str__(self) -> str:
        return f"{self.verb} {self.resource} {self.name}".strip()


def rule(verbs: str, resources: str, group: str = "", names: Iterable[str] = ()) -> Json:
    """Build an RBAC rule. `verbs` and `resources` are separated by spaces."""
    named = {"resourceNames": list(names)} if names else {}
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split(), **named}


def rights_in(rules: Iterable[Json]) -> list[Right]:
    """Expand RBAC rules into single rights."""
    return [
        Right(verb, group, resource, name)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
        for name in rule.get("resourceNames") or [""]
    ]


def allows(rule: Json, right: Right) -> bool:
    """Whether this RBAC rule, by itself, gives that right."""
    asked = {"verbs": right.verb, "apiGroups": right.group, "resources": right.resource}
    names = rule.get("resourceNames")
    return (not names or right.name in names) and all(
        {value, "*"}.intersection(rule.get(field) or ()) for field, value in asked.items()
    )


async def lacking(
    api: Api,
    rights: Sequence[Right],
    namespace: str | None = None,
    headers: Mapping[str, str] | None = None,
    user: str | None = None,
) -> list[Right]:
    """Return the rights that `user`, or the caller, lacks in `namespace`, or else cluster-wide."""
    reviews = ACCESS_REVIEWS if user else SELF_ACCESS_REVIEWS

    async def has(right: Right) -> bool:
        main, _, sub = right.resource.partition("/")
        asked = right._asdict() | {"resource": main, "subresource": sub}
        spec = {"resourceAttributes": asked | {"namespace": namespace or ""}}
        body = reviews.new({}, spec=spec | ({"user": user} if user else {}))
        review = await api.create(reviews.at(), body, headers=headers)
        return bool(review["status"].get("allowed"))

    answers = await parallel.each(has, rights)
    return [right for right, allowed in zip(rights, answers, strict=True) if not allowed]


async def first_lacking(
    api: Api,
    rights: Sequence[Right],
    namespaces: Iterable[str],
    headers: Mapping[str, str] | None = None,
) -> tuple[str, list[Right]] | None:
    """Return the first namespace in which the caller lacks some of `rights`, and those rights.

    This takes about one request for each namespace, and none of those for a cluster-wide admin.
    """
    if not (local := await lacking(api, rights, None, headers)):
        return None

    async def not_in_rules(namespace: str) -> tuple[str, list[Right]]:
        """Return the namespace, and the rights that its SelfSubjectRulesReview does not show."""
        body = RULES_REVIEWS.new({}, spec={"namespace": namespace})
        review = await api.create(RULES_REVIEWS.at(), body, headers=headers)
        rules = review["status"].get("resourceRules") or []
        return namespace, [each for each in local if not any(allows(r, each) for r in rules)]

    for namespace, unlisted in await parallel.each(not_in_rules, namespaces):
        # A webhook authorizer lists no rules, so only an access review can say no.
        if unlisted and (missing := await lacking(api, unlisted, namespace, headers)):
            return namespace, missing
    return None


async def require(api: Api, rules: Iterable[Json], namespace: str | None = None) -> None:
    """Raise VkError unless the caller may do all that `rules` allow."""
    if missing := await lacking(api, rights_in(rules), namespace):
        raise _permission_error(api, namespace, missing)


async def require_in_each(api: Api, rules: Iterable[Json], namespaces: Iterable[str]) -> None:
    if found := await first_lacking(api, rights_in(rules), namespaces):
        raise _permission_error(api, *found)


def _permission_error(api: Api, namespace: str | None, missing: list[Right]) -> VkError:
    where = f" in the namespace {namespace}" if namespace else ""
    return VkError(
        f"the {api.role}'s user lacks permission to {listed(map(str, missing))}{where}. "
        f"Grant that, or choose an admin's credentials with {cluster.credential_flags(api)}."
    )
