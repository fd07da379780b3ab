"""Namespaces that a label offloads, and the lists in which the two clusters agree on them.

Each such namespace gets a counterpart: a provider's namespace whose name comes from the namespace's
UID, so one that is made again gets another. Three ConfigMaps hold a `Listing`:

    vk-NAME-requests      in the provider, by vk: what it wants of each counterpart
    vk-NAME-counterparts  in the provider, by the agent: those that have one of the N places
    vk-NAME-counterparts  in the consumer, by vk: what its replicas and the gateways serve

A counterpart that a list lacks is never deleted for that reason. Nothing here touches a cluster.
`--help` loads this module, so it imports nothing that is slow to load.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from vk.inputs.limits import MAX_LABEL, MAX_NAMESPACES
from vk.kube.resources import CONFIG_MAPS, Json
from vk.peering.names import PEERING_LABEL, Peering
from vk.peering.placement import Place

# On a counterpart. The chart's policies go by this label and the end of the name.
COUNTERPART_LABEL = "vk/dynamic"
# The chart's consumer/node.yaml and templates/webhook.yaml have these too.
RESERVED_PREFIXES = ("kube-", "openshift-", "cattle-", "vk-")
MAX_LISTED = 2 * MAX_NAMESPACES  # As many may wait as can have a place. That fits a ConfigMap.
MAX_NOTE = 300

_KEY = "listing"
_DIGITS = 10
_Label = Annotated[str, Meta(max_length=MAX_LABEL, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?\Z")]


class State(StrEnum):
    """What has become of the consumer's namespace."""

    LABELLED = "Labelled"  # It is offloaded.
    DRAINING = "Draining"  # It takes no new pod, but still has pods or volumes in the counterpart.
    VOLUMES_LEFT = "VolumesLeft"  # It is gone, and a PersistentVolume has its data there.
    UNLABELLED = "Unlabelled"  # It has lost the label, and needs the counterpart no more.
    DELETED = "Deleted"  # It is deleted, and needs the counterpart no more.


class Counterpart(msgspec.Struct, frozen=True, omit_defaults=True):
    name: _Label  # In the provider.
    namespace: _Label  # In the consumer.
    uid: _Label  # That of the consumer's namespace.
    state: State
    ready: bool = False  # It exists, with its limits and vk's rights.
    note: Annotated[str, Meta(max_length=MAX_NOTE)] = ""  # Why it is not ready, or has not gone.

    @property
    def is_released(self) -> bool:
        """Whether the agent may delete the counterpart, once that is empty."""
        return self.state in (State.UNLABELLED, State.DELETED)

    @property
    def is_served(self) -> bool:
        """Whether the consumer's namespace has pods in the counterpart, or is to have some."""
        return self.state in (State.LABELLED, State.DRAINING)


class Listing(msgspec.Struct, frozen=True):
    limit: Annotated[int, Meta(ge=0, le=MAX_NAMESPACES)] = 0  # The writer's --dynamic-namespaces.
    counterparts: Annotated[tuple[Counterpart, ...], Meta(max_length=MAX_LISTED)] = ()

    def by_name(self) -> dict[str, Counterpart]:
        return {each.name: each for each in self.counterparts}

    def mapping(self) -> dict[str, str]:
        """Return the provider's namespace for each of the consumer's that can use it now."""
        return {e.namespace: e.name for e in self.counterparts if e.ready and e.is_served}


def requests_name(name: str) -> str:
    """Return the name of the provider's ConfigMap in which vk asks for counterparts."""
    return f"vk-{name}-requests"


def counterparts_name(name: str) -> str:
    """Return the name of the ConfigMap in which each release lists the counterparts."""
    return f"vk-{name}-counterparts"


def read(config_map: Json | None) -> Listing | None:
    """Return the ConfigMap's listing, or None if that is missing or damaged."""
    try:
        return msgspec.json.decode((config_map or {})["data"][_KEY], type=Listing)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None


def config_map(metadata: Json, listing: Listing) -> Json:
    """Build the ConfigMap that holds the listing."""
    return CONFIG_MAPS.new(metadata, data={_KEY: msgspec.json.encode(listing).decode()})


def requests_config_map(peering: Peering, listing: Listing) -> Json:
    """Build the provider's ConfigMap in which vk asks for these counterparts."""
    metadata = {"namespace": peering.remote_namespace, "name": requests_name(peering.remote_name)}
    return config_map(metadata | {"labels": peering.labels}, listing)


def label(name: str) -> str:
    """Return the key of the label that offloads a namespace to the peering `name`."""
    return f"offload.vk/{name}"


def counterpart_name(peering: Peering, namespace: str, uid: str) -> str:
    """Return NS-NAME-HASH, with as much of the namespace's name as fits."""
    digest = hashlib.sha256(f"{peering.remote_id}/{namespace}/{uid}".encode()).hexdigest()
    end = f"-{peering.remote_name}-{digest[:_DIGITS]}"
    return namespace[: MAX_LABEL - len(end)].rstrip("-") + end


def is_counterpart_name(remote_name: str | None, namespace: str) -> bool:
    """Whether a provider's namespace is named like a counterpart of this peering, or of any."""
    return bool(re.search(rf"-{remote_name or '.+'}-[0-9a-f]{{{_DIGITS}}}\Z", namespace))


@dataclass
class NamespaceSet:
    """Some of the provider's namespaces by name, and perhaps every counterpart of a peering."""

    names: set[str]
    places: int = 0  # --dynamic-namespaces. With none, the set has no counterpart.
    remote_name: str | None = None  # The peering's name in the provider, if that is known.

    def __contains__(self, name: object) -> bool:
        """Counterparts count by their names' form, as new ones may come at any moment."""
        is_counterpart = self.places > 0 and is_counterpart_name(self.remote_name, str(name))
        return is_counterpart or name in self.names


def genuine(peering: Peering, counterparts: Iterable[Counterpart]) -> dict[str, Counterpart]:
    """Return by name those of the other cluster's entries whose names this peering would give.

    One that the options map by name is left out, as it is an ordinary namespace from then on.
    """
    mapped = set(peering.namespaces.values())
    return {
        each.name: each
        for each in counterparts
        if each.name == counterpart_name(peering, each.namespace, each.uid)
        if each.name not in mapped and not each.name.startswith(RESERVED_PREFIXES)
    }


def refusal(namespace: Json, name: str, homes: Iterable[str | None] = ()) -> str | None:
    """Return why the label of the peering `name` cannot offload this labelled namespace, or None.

    `homes` are the namespaces of vk's releases.
    """
    local, labels = namespace["metadata"]["name"], namespace["metadata"].get("labels") or {}
    if local in homes or PEERING_LABEL in labels:
        return "it is one of vk's own"
    # The counterpart of `kube` would be kube-NAME-HASH.
    if prefix := next((each for each in RESERVED_PREFIXES if f"{local}-".startswith(each)), None):
        return f"names that begin with {prefix} are kept for the system and for vk"
    if (mode := labels.get(label(name))) not in tuple(Place):
        return f"its value {mode!r} is not manual, overflow or always"
    return None
