"""Which pods come to the node, and where in the provider they may run."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from vk.errors import VkError
from vk.inputs.limits import MAX_ENTRIES
from vk.kube.resources import Json
from vk.peering.names import check_label

ARCH_LABEL = "kubernetes.io/arch"
OS_LABEL = "kubernetes.io/os"

_VALUE = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?"
QUALIFIED_NAME = rf"(?:{_DOMAIN}/)?{_VALUE}"
_SELECTOR = re.compile(rf"({QUALIFIED_NAME})=({_VALUE})?")
_TOLERATION = re.compile(
    rf"({QUALIFIED_NAME})(=(?:{_VALUE})?)?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
)


class Place(StrEnum):
    """Which of an offloaded namespace's new pods go to the node."""

    MANUAL = "manual"  # Those that ask for it.
    OVERFLOW = "overflow"  # Also those that no real node has room for.
    ALWAYS = "always"


def parse_places(items: Iterable[str], source: str) -> dict[str, str]:
    """Parse `NS=MODE` items into each namespace's `Place`.

    Raises VkError for a malformed item, two modes for one namespace, or kube-system with any mode
    but manual.
    """
    places: dict[str, str] = {}
    for item in items:
        namespace, _, mode = item.partition("=")
        if mode not in list(Place):
            raise VkError(
                f"{source} {item!r} does not name a namespace and one of {', '.join(Place)}. "
                "Write it like shop=overflow."
            )
        check_label(namespace, f"namespace for {source}")
        if namespace == "kube-system" and mode != Place.MANUAL:
            raise VkError(
                f"{source} cannot take kube-system, whose pods keep the cluster running. "
                "Let single workloads there ask for the node."
            )
        if places.setdefault(namespace, mode) != mode:
            raise VkError(
                f"{source} gives {namespace} both {places[namespace]} and {mode}. Keep one."
            )
    return places


@dataclass(frozen=True)
class Placement:
    """The node selector, tolerations and RuntimeClass for a peering's copies in the provider."""

    node_selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: tuple[Json, ...] = ()
    runtime_class: str | None = None

    def admits(self, node: Json) -> bool:
        """Whether `node` matches the selector, and has no taint that would keep a copy off."""
        return self.node_selector.items() <= (node["metadata"].get("labels") or {}).items() and all(
            any(tolerates(toleration, taint) for toleration in self.tolerations)
            for taint in node["spec"].get("taints") or []
            if taint["effect"] != "PreferNoSchedule"
        )


def tolerates(toleration: Json, taint: Json) -> bool:
    return (
        toleration.get("effect", "") in ("", taint["effect"])
        and toleration.get("key", "") in ("", taint["key"])
        and (
            toleration.get("operator") == "Exists"
            or toleration.get("value", "") == taint.get("value", "")
        )
    )


def parse_selector(items: Iterable[str], source: str) -> dict[str, str]:
    """Parse a node selector from comma-separated lists of `KEY=VALUE`.

    Raises VkError, which names `source`, for malformed, conflicting or too many items.
    """
    selector: dict[str, str] = {}
    for item in _limited(items, source):
        if not (match := _SELECTOR.fullmatch(item)):
            raise VkError(f"{item!r} in {source} is not a node label. Write KEY=VALUE.")
        key, value = match[1], match[2] or ""
        if selector.setdefault(key, value) != value:
            raise VkError(f"{source} gives {key} two values, which no node has. Keep one.")
    return selector


def parse_tolerations(items: Iterable[str], source: str) -> tuple[Json, ...]:
    """Parse tolerations from comma-separated lists of taints, as `kubectl taint` writes them.

    Raises VkError, which names `source`, for malformed or too many items.
    """
    tolerations = []
    for item in _limited(items, source):
        if not (match := _TOLERATION.fullmatch(item)):
            raise VkError(
                f"{item!r} in {source} is not a taint. Write KEY[=VALUE][:EFFECT], where EFFECT "
                "is NoSchedule, PreferNoSchedule or NoExecute."
            )
        key, value, effect = match.groups()
        how = {"operator": "Equal", "value": value[1:]} if value else {"operator": "Exists"}
        tolerations.append({"key": key, **how, **({"effect": effect} if effect else {})})
    return tuple(tolerations)


def parse_runtime_class(text: str | None, source: str) -> str | None:
    return parse_class(text, source, "RuntimeClass")


def parse_class(text: str | None, source: str, kind: str) -> str | None:
    """Return `text` as the name of a `kind`, or None if empty. Raises VkError if it is invalid."""
    if text and not re.fullmatch(_DOMAIN, text):
        raise VkError(
            f"{text!r} in {source} is not the name of a {kind}. "
            f"`kubectl get {kind.lower()}` on the provider lists them."
        )
    return text or None


def _limited(items: Iterable[str], source: str) -> list[str]:
    """Split comma-separated lists into items. Raises VkError for more than MAX_ENTRIES.

    The limit is needed because the lists can come from a pod's annotation.
    """
    parts = split_commas(items)
    if len(parts) > MAX_ENTRIES:
        raise VkError(f"{source} is past its limit: at most {MAX_ENTRIES} items. Give fewer.")
    return parts


def split_commas(items: Iterable[str]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",") if part.strip()]
