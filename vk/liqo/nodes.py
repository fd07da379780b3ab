"""Which Nodes the hook may serve, and where their kubelets are. Pure functions."""

import contextlib
import ipaddress
from dataclasses import dataclass

from vk.kube.dial import join_host
from vk.kube.resources import Json
from vk.peering.names import NODE_LABEL, provider_id

# A k3s or RKE2 agent writes the first two, and a real kubelet the third as it registers.
AGENT_ANNOTATIONS = (
    "k3s.io/node-args",
    "rke2.io/node-args",
    "volumes.kubernetes.io/controller-managed-attach-detach",
)
AGENT_IDS = ("k3s://", "rke2://")
MACHINE_FIELDS = ("bootID", "machineID", "systemUUID")
REAL_RUNTIMES = ("containerd://", "cri-o://", "docker://")


@dataclass(frozen=True)
class Kubelet:
    ip: str
    port: int

    def __str__(self) -> str:
        return join_host(self.ip, self.port)


def ips_of(node: Json) -> list[str]:
    """Return the node's IP addresses, in the order that an API server prefers them."""
    found = []
    for kind in ("InternalIP", "ExternalIP"):
        for entry in node.get("status", {}).get("addresses") or []:
            if entry["type"] == kind:
                with contextlib.suppress(ValueError):
                    found.append(str(ipaddress.ip_address(entry["address"])))
    return found


def port_of(node: Json) -> int:
    """Return the kubelet's port, or 0 if the Node gives none."""
    endpoints = node.get("status", {}).get("daemonEndpoints", {})
    return int(endpoints.get("kubeletEndpoint", {}).get("Port", 0))


def is_vk_node(node: Json) -> bool:
    metadata, given = node["metadata"], node.get("spec", {}).get("providerID")
    return given == provider_id(metadata["name"]) or NODE_LABEL in (metadata.get("labels") or {})


def sign_of_agent(node: Json) -> str | None:
    """Describe a sign that a real kubelet runs the node, or return None if there is no sign.

    Labels are not used, as anyone can add them. Nor is the version, as a virtual kubelet may
    report the cluster's.
    """
    annotations = node["metadata"].get("annotations") or {}
    info = node.get("status", {}).get("nodeInfo", {})
    given, runtime = node.get("spec", {}).get("providerID", ""), info.get("containerRuntimeVersion")
    signs = [
        *(f"the annotation {key}" for key in AGENT_ANNOTATIONS if key in annotations),
        *(f"a {field}" for field in MACHINE_FIELDS if info.get(field)),
        *([f"the providerID {given}"] if given.startswith(AGENT_IDS) else []),
        *([f"the runtime {runtime}"] if (runtime or "").startswith(REAL_RUNTIMES) else []),
    ]
    return signs[0] if signs else None


def kubelet_of(node: Json) -> Kubelet | str:
    """Return the kubelet to relay the node's dials to, or why the hook must not serve the node."""
    if is_vk_node(node):
        return "it is one of vk's own nodes, which hold their own tunnels"
    if sign := sign_of_agent(node):
        return f"it may be a real agent's node, since it has {sign}"
    ips, port = ips_of(node), port_of(node)
    if not ips or not 0 < port < 1 << 16:
        # This also covers a Node that was created before its real agent first reported.
        return "it gives no IP address and kubelet port yet"
    address = ipaddress.ip_address(ips[0])
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_link_local or address.is_unspecified:
        return f"its address {ips[0]} would lead to the hook's own host or link"
    return Kubelet(ips[0], port)
