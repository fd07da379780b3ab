"""What a peering is called in both clusters.

These names are stored in users' clusters, so none of them may change.
"""

import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vk.errors import VkError
from vk.inputs.limits import MAX_LABEL

# On everything that a peering creates, in either cluster.
PEERING_LABEL = "vk/peering"
# On provider objects: the UID of the consumer's kube-system namespace.
CONSUMER_LABEL = "vk/consumer"
# On provider namespaces that vk created, as opposed to those that already existed.
CREATED_LABEL = "vk/created"
# The Node's label and the key of its taint. The value is the peering's name.
NODE_LABEL = "vk/virtual-node"
# On the Node: the UID of the provider's kube-system namespace.
PROVIDER_ANNOTATION = "vk/provider"
# On the Node: JSON for `vk status`.
REPORT_ANNOTATION = "vk/report"
# On the Node: the keys that --node-label set, so that vk removes those and never an admin's.
NODE_LABELS_ANNOTATION = "vk/node-labels"
# On the Node, from `vk unpeer`: vk then takes its finalizer off every copy.
UNPEERING_ANNOTATION = "vk/unpeering"
# On the copy of a pod that runs once, until the consumer has its result.
FINALIZER = "vk/unrecorded-result"

# The hook for Liqo's nodes: its Helm release and namespace, and the label on all that it creates.
HOOK = "liqo-hook"  # Not vk-liqo, which a peering named liqo would use.
HOOK_LABELS = {"vk/hook": "liqo"}
HOOK_SELECTOR = "vk/hook=liqo"
LIQO_SELECTOR = "liqo.io/type=virtual-node"
HOOK_LIFETIME = 24 * 3600  # Of the hook's certificates. Short, as it can always get new ones.

DISTROS = ("k3s", "rke2", "kubernetes")
KUBELET_PORT = 10250
CERTIFICATE_LIFETIME = 30 * 24 * 3600  # Short, since a node's certificate cannot be revoked.
MAX_NAME = 40  # Leaves space for prefixes and suffixes within Helm's 53 and a label's 63.
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")
_GUESTS = uuid.UUID("5b1f6c0e-7a43-4c57-9d2e-8f30a6b4c1d9")


def guest_id(guest: str) -> str:
    """Return a guest's value of CONSUMER_LABEL.

    It is derived from the guest's name, since the inviting provider does not know the consumer.
    """
    return str(uuid.uuid5(_GUESTS, guest))


def node_user(name: str) -> str:
    return f"system:node:{name}"


def provider_id(name: str) -> str:
    """Return the Node's spec.providerID, vk://NAME."""
    return f"vk://{name}"


def autonomy_user(name: str) -> str:
    """Return the user that the node impersonates to add tolerations to pods.

    NodeRestriction forbids a node to add them itself.
    """
    return f"vk:autonomy:{name}"


def check_label(text: str, what: str, limit: int = MAX_LABEL) -> str:
    """Return `text` if it is a DNS label, and raise VkError if not."""
    if len(text) > limit or not _DNS_LABEL.fullmatch(text):
        raise VkError(
            f"{text!r} is not a valid {what}. Use at most {limit} lower-case letters, "
            "digits and '-', starting and ending with a letter or digit."
        )
    return text


def check_name(name: str) -> str:
    return check_label(name, "peering name", MAX_NAME)


def check_guest(guest: str, source: str = "") -> str:
    return check_label(guest, "guest name", MAX_NAME)


def parse_offload(name: str, items: Iterable[str]) -> dict[str, str]:
    """Map consumer namespaces to provider ones, from `NS[=REMOTE]` items.

    Raises VkError for an invalid name, or unless the mapping is one to one.
    """
    mapped: dict[str, str] = {}
    owners: dict[str, str] = {}
    for item in items:
        local, explicit, remote = item.partition("=")
        check_label(local, "namespace for --offload")
        if not explicit:
            remote = f"{local}-{name}"
            if len(remote) > MAX_LABEL:
                raise VkError(
                    f"the provider namespace {remote!r} would be longer than {MAX_LABEL} "
                    f"characters. Name a shorter one with --offload {local}=REMOTE."
                )
        check_label(remote, "provider namespace for --offload")
        if mapped.setdefault(local, remote) != remote:
            raise VkError(f"--offload maps {local} to both {mapped[local]} and {remote}. Keep one.")
        if owners.setdefault(remote, local) != local:
            raise VkError(
                f"--offload maps two namespaces to {remote}, where their names could clash. "
                "Give each its own."
            )
    return mapped


@dataclass(frozen=True)
class Peering:
    """The link that makes a provider cluster one node of a consumer cluster."""

    name: str
    consumer_id: str
    namespaces: Mapping[str, str]  # Consumer namespace to provider namespace.
    volumes: bool = False  # Whether volume claims follow pods.
    guest: str | None = None  # The name under which the provider invited the consumer, if any.
    installed: bool = False  # Whether the chart runs vk, and not a person.
    known_as: tuple[str, str] | None = None  # The provider's name and id for it, from the join.
    remote_namespace: str | None = None  # That of the provider's release, from the join.

    @property
    def remote_name(self) -> str:
        """The peering's name in the provider."""
        return self.known_as[0] if self.known_as else self.guest or self.name

    @property
    def remote_id(self) -> str:
        """The consumer's id in the provider."""
        if self.known_as:
            return self.known_as[1]
        return guest_id(self.guest) if self.guest else self.consumer_id

    @property
    def labels(self) -> dict[str, str]:
        """The labels on every provider object of this peering."""
        return {PEERING_LABEL: self.remote_name, CONSUMER_LABEL: self.remote_id}

    @property
    def selector(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.labels.items())

    def owns(self, obj: Mapping[str, Any]) -> bool:
        """Whether a provider object has this peering's labels."""
        return bool(self.labels.items() <= (obj["metadata"].get("labels") or {}).items())
