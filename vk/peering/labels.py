"""The Node's labels: vk's own, and those that --node-label adds. Pure functions."""

import re
from collections.abc import Iterable, Mapping

from vk.errors import VkError
from vk.peering.names import NODE_LABEL, PEERING_LABEL
from vk.peering.placement import ARCH_LABEL, OS_LABEL, parse_selector

HOSTNAME_LABEL = "kubernetes.io/hostname"
ZONE_LABEL = "topology.kubernetes.io/zone"

_PLATFORM = (OS_LABEL, ARCH_LABEL, f"beta.{OS_LABEL}", f"beta.{ARCH_LABEL}")
# NodeRestriction reserves these domains, apart from the subdomains and labels that follow.
_RESERVED_DOMAINS = ("kubernetes.io", "k8s.io")
_KUBELET_DOMAINS = ("kubelet.kubernetes.io", "node.kubernetes.io")
_KUBELET_LABELS = (
    ZONE_LABEL,
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
    "beta.kubernetes.io/instance-type",
)
_DNS_PART = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?")


def own(name: str) -> dict[str, str]:
    """Return the labels that vk always puts on the node `name`."""
    return {
        PEERING_LABEL: name,
        NODE_LABEL: name,
        HOSTNAME_LABEL: name,
        "type": "virtual-kubelet",  # The DaemonSets of several clouds avoid nodes with this.
        "node.kubernetes.io/exclude-from-external-load-balancers": "true",
        "cattle.rancher.io/node-status": "ignore",  # Or Rancher would try to upgrade the node.
    }


def parse(items: Iterable[str], source: str) -> dict[str, str]:
    """Parse node labels from comma-separated lists of `KEY=VALUE`.

    Raises VkError, which names `source`, for a label that is malformed or may not be set.
    """
    labels = parse_selector(items, source)
    for key in labels:
        if refusal := _refusal(key):
            raise VkError(f"{source} cannot set the label {key}: {refusal}")
    return labels


def replaced(
    present: Mapping[str, str], earlier: Iterable[str], given: Mapping[str, str]
) -> dict[str, str]:
    """Return the labels `present`, without the keys in `earlier` and with the labels `given`."""
    # One key that a node may not touch would have the whole write refused.
    dropped = {key for key in earlier if not _refusal(key)}
    return {key: value for key, value in present.items() if key not in dropped} | dict(given)


def _refusal(key: str) -> str | None:
    """Return why --node-label may not set the label `key`, or None if it may."""
    domain = key.rpartition("/")[0]
    if domain and not all(map(_DNS_PART.fullmatch, domain.split("."))):
        return f"{domain} is not a DNS name. Write it like example.com/gpu=a100."
    if key in _PLATFORM:
        return (
            "vk takes it from the provider's nodes. "
            f"Choose among those with --remote-node-selector {key.removeprefix('beta.')}=VALUE."
        )
    if domain == "vk" or key in own(""):
        return "it is one of vk's own. Choose another key."
    allowed = key in _KUBELET_LABELS or _within(domain, _KUBELET_DOMAINS)
    if _within(domain, _RESERVED_DOMAINS) and not allowed:
        return (
            "Kubernetes does not let a node give itself that label. "
            "Choose another key, or set it as an admin with `kubectl label node`."
        )
    return None


def _within(domain: str, parents: Iterable[str]) -> bool:
    """Whether the domain is one of `parents`, or a subdomain of one."""
    return any(f".{domain}".endswith(f".{parent}") for parent in parents)
