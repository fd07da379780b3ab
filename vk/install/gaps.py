"""What a peering of `vk run` lacks, after an upgrade or somebody's edit.

The consumer is asked with the node's own keys, so a restart needs no admin unless there is a gap.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vk.errors import listed
from vk.install import batch, grants, reviews
from vk.install.pod_security import ENFORCE
from vk.kube.api import Api
from vk.kube.resources import NAMESPACES, RUNTIME_CLASSES, Json
from vk.layout import labels_of
from vk.names import Peering, autonomy_user
from vk.node.objects import runtime_class


class Gap(NamedTuple):
    role: str  # Of the cluster that it is in.
    text: str
    essential: bool = False  # The peering was removed or changed, so it must be set up again.


async def in_consumer(
    node: Api, name: str, namespaces: Mapping[str, str], *, autonomy: bool, approve_serving: bool
) -> list[Gap]:
    gaps = []
    wanted = grants.consumer_grants(name, (), autonomy=autonomy, approve_serving=approve_serving)
    missing: list[reviews.Right] = []
    for role in (each for each in wanted if "rules" in each):
        place = role["metadata"].get("namespace")
        missing += await reviews.lacking(node, reviews.rights_in(role["rules"]), place)
    if missing:
        # Without the CA bundles, which are the only ConfigMaps here, the daemon cannot work.
        essential = any(right.resource == "configmaps" for right in missing)
        gaps.append(
            Gap("consumer", f"the node lacks permission to {listed(map(str, missing))}", essential)
        )
    if autonomy and not any(right.verb == "impersonate" for right in missing):
        rights, headers = (
            reviews.rights_in(grants.AUTONOMY_RULES),
            {"Impersonate-User": autonomy_user(name)},
        )
        if found := await reviews.first_lacking(node, rights, namespaces, headers):
            gaps.append(Gap("consumer", f"--autonomy lacks its grant in the namespace {found[0]}"))
    if text := of_runtime_class(name, await node.find(RUNTIME_CLASSES.named(name))):
        gaps.append(Gap("consumer", text))
    return gaps


def of_runtime_class(name: str, found: Json | None) -> str | None:
    if found is None:
        return f"the RuntimeClass {name} is missing"
    wanted, has = runtime_class(name)["scheduling"], found.get("scheduling") or {}
    if not wanted["nodeSelector"].items() <= (has.get("nodeSelector") or {}).items():
        return f"the RuntimeClass {name} does not select the node"
    if keys := [t["key"] for t in wanted["tolerations"] if t not in (has.get("tolerations") or [])]:
        return f"the RuntimeClass {name} does not tolerate {listed(keys)}"
    return None


async def in_provider(provider: Api, peering: Peering) -> list[Gap]:
    names = list(peering.namespaces.values())
    answers = await batch.each(lambda name: provider.find(NAMESPACES.named(name)), names)
    found = dict(zip(names, answers, strict=True))
    gaps = []
    if absent := [name for name, each in found.items() if each is None]:
        gaps.append(
            Gap("provider", f"the provider has no namespace {listed(absent)}", essential=True)
        )
    ours = {name: each for name, each in found.items() if each and peering.owns(each)}
    if bare := [name for name, each in ours.items() if ENFORCE not in labels_of(each)]:
        gaps.append(
            Gap("provider", f"the provider's namespace {listed(bare)} has no Pod Security level")
        )
    return gaps


async def optional_rights(provider: Api, namespaces: Iterable[str]) -> list[str]:
    """A warning, if the provider's user lacks rights that the daemon can do without."""
    rights = reviews.rights_in(grants.PROVIDER_OPTIONAL_RULES)
    if not (found := await reviews.first_lacking(provider, rights, namespaces)):
        return []
    namespace, missing = found
    kinds = list(dict.fromkeys(right.resource for right in missing))
    return [
        f"the provider's user lacks rights on {listed(kinds)} in the namespace {namespace}. Pods "
        f"run without them, but {'; '.join(grants.COST_OF_LACKING[kind] for kind in kinds)}"
    ]
