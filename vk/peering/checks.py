"""What must hold before a peering changes anything. Each check raises VkError."""

import asyncio
from collections.abc import Iterable, Mapping

from vk.errors import VkError
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.errors import ApiError, Unreachable
from vk.kube.resources import NODES, PODS, RUNTIME_CLASSES, SELF_ACCESS_REVIEWS, Json
from vk.kube.status import finished
from vk.names import PEERING_LABEL
from vk.node.objects import check_ours

REACH_TIMEOUT = 10.0
MAX_LISTED = 8


def listed(items: Iterable[str]) -> str:
    """The first few, and how many more there are."""
    names = list(items)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def _flags(api: Api) -> str:
    prefix = "--remote-" if api.role == "provider" else "--"
    return f"{prefix}kubeconfig or {prefix}context"


async def reach(api: Api) -> str:
    """The cluster's version."""
    try:
        return await cluster.version(api, REACH_TIMEOUT)
    except Unreachable as error:
        raise VkError(
            f"{error}. Check that it is up, or choose another with {_flags(api)}."
        ) from None
    except ApiError as error:
        problem = "rejects these credentials" if error.status == 401 else f"answered {error.status}"
        raise VkError(
            f"the {api.role} at {api.server} {problem}. "
            f"Check that kubectl works with it, or choose another with {_flags(api)}."
        ) from None


async def rights(api: Api, rules: Iterable[Json], namespace: str | None = None) -> None:
    """The caller may do all that `rules` allow."""

    async def lacks(verb: str, group: str, resource: str, name: str) -> str | None:
        main, _, sub = resource.partition("/")
        asked = {"verb": verb, "group": group, "resource": main, "subresource": sub}
        spec = {"resourceAttributes": {**asked, "name": name, "namespace": namespace or ""}}
        review = await api.create(SELF_ACCESS_REVIEWS.at(), SELF_ACCESS_REVIEWS.new({}, spec=spec))
        return None if review["status"].get("allowed") else f"{verb} {resource} {name}".strip()

    missing: list[str] = []
    for rule in rules:
        answers = await asyncio.gather(
            *(
                lacks(verb, rule["apiGroups"][0], resource, name)
                for resource in rule["resources"]
                for verb in rule["verbs"]
                for name in rule.get("resourceNames") or [""]
            )
        )
        missing += filter(None, answers)
    if missing:
        where = f" in the namespace {namespace}" if namespace else ""
        raise VkError(
            f"the {api.role}'s user lacks permission to {listed(missing)}{where}. "
            f"Grant that, or choose an admin's credentials with {_flags(api)}."
        )


async def name_is_free(consumer: Api, name: str, provider_id: str | None = None) -> Json | None:
    """The name is unused, or this peering's. Returns its RuntimeClass, if there is one."""
    check_ours(await consumer.find(NODES.named(name)), provider_id)
    found = await consumer.find(RUNTIME_CLASSES.named(name))
    if found and (found["metadata"].get("labels") or {}).get(PEERING_LABEL) != name:
        raise VkError(
            f"the consumer has a RuntimeClass {name} that vk did not make. Choose another name."
        )
    return found


async def none_stranded(
    consumer: Api, name: str, before: Mapping[str, str], after: Mapping[str, str]
) -> None:
    """No namespace that has offloaded pods is taken away or mapped elsewhere."""
    for namespace, remote in before.items():
        if after.get(namespace) == remote:
            continue
        pods = await consumer.items(PODS.at(namespace), {"fieldSelector": f"spec.nodeName={name}"})
        running = [p for p in pods if not finished(p)]
        if running:
            raise VkError(
                f"the namespace {namespace} has offloaded pods: "
                f"{listed(pod['metadata']['name'] for pod in running)}. "
                f"Delete them first, or keep --offload {namespace}={remote}."
            )
