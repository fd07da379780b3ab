"""What the daemon, the gateways and the CLI must agree on for --network.

The names are stored in users' clusters, so none of them may change.
"""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from vk.errors import VkError
from vk.peering.names import check_label

# The ports of a gateway's pod. A private GKE cluster lets its API server reach pods on 443 and
# 10250 only. Between nodes, the usual firewall of EKS passes TCP from 1025 up, and UDP 53 only.
LINK_PORT = 10250  # For links that come through the API server.
DIRECT_LINK_PORT = 8443  # For --link-address.
METRICS_PORT = 8080  # Also for probes and the other replicas.
STATUS_PORT = 443  # The same routes, for `vk status` and `vk doctor` through the API server.
DNS_PORT = 53  # UDP.
DNS_HIGH_PORT = 5353  # TCP. Also UDP, to which the Service of an earlier chart leads.
DNS_PORT_NAME = "dns"  # The name of DNS_PORT in the pod, which an earlier chart's pods lack.
ROUTER_CONTROL_PORT = 8081  # With --pod-ips: for the routers' questions.
# For the connections that they carry. With one port, a node could open only 470 a second for long.
ROUTER_DATA_PORTS = range(8082, 8098)
# These stand for endpoints in the other cluster. They are below those of outgoing connections.
GATEWAY_PORTS = range(20000, 32768)

GATEWAY_LABEL = "vk/gateway"  # On the gateways' pods. The value is the peering's name.
ROUTER_LABEL = "vk/router"  # The same, on the routers' pods.
SERVICE_LABEL = "kubernetes.io/service-name"
MANAGER_LABEL = "endpointslice.kubernetes.io/managed-by"
SLICE_CONTROLLER = "endpointslice-controller.k8s.io"
GATEWAY_MANAGER = "gateway.vk"  # The value of MANAGER_LABEL on all that a gateway writes.
# On a consumer's Service, as "true": its own namespace's policies do not judge its traffic.
IGNORE_POLICY_ANNOTATION = "vk/ignore-network-policy"
# On the copy of a pod that resolves names through the gateway: the nameserver's address.
DNS_ANNOTATION = "vk/dns"
# On a copy whose /etc/hosts is read-only and lacks the pod's own name: that file's text.
HOSTS_ANNOTATION = "vk/hosts"
INIT_CONTAINER = "vk-network"  # vk adds it to some copies.

API_SERVICE = ("default", "kubernetes")
# The keys of the link's Secret, in the order of the fields of `vk.link.Keys`.
KEY_FILES = ("tls.crt", "tls.key", "peer.crt")
# The dialling gateway's Secret also has these: how to reach the other cluster, and what to dial.
KUBECONFIG_KEY = "kubeconfig"
SERVICE_KEY = "service"


def is_gateways_port(port: int) -> bool:
    """Whether a gateway's pod may listen on this TCP port."""
    own = LINK_PORT, DIRECT_LINK_PORT, METRICS_PORT, STATUS_PORT, DNS_HIGH_PORT, ROUTER_CONTROL_PORT
    return port in own or port in ROUTER_DATA_PORTS or port in GATEWAY_PORTS


def gateway_name(name: str) -> str:
    """Return the name of a gateway's Deployment, Service, ServiceAccount and ports ConfigMap."""
    return f"vk-{name}-gateway"


def router_name(name: str) -> str:
    """Return the name of the routers' DaemonSet and ServiceAccount."""
    return f"vk-{name}-router"


def directory_name(name: str) -> str:
    """Return the name of the provider's ConfigMap that describes the consumer's Services."""
    return f"vk-{name}-directory"


def link_secret(name: str) -> str:
    """Return the name of the Secret that holds the keys of the gateways' link."""
    return f"vk-{name}-link"


def lasting_link_token(name: str) -> str:
    """Return the name of the Secret in which earlier charts had a token that never expires."""
    return f"vk-{name}-link-token"


def gateway_role(name: str, consumer_id: str | None) -> str:
    """Return the name of the gateway's RoleBinding in its own namespace.

    Give `consumer_id` for the provider's. Earlier charts had this name in every namespace.
    """
    return f"vk:{name}:gateway" + (f":for:{consumer_id}" if consumer_id else "")


def namespace_role(name: str, consumer_id: str | None) -> str:
    """Return the name of the gateway's RoleBinding in an offloaded or mapped namespace.

    Give `consumer_id` for the provider's. The ClusterRole has the same name.
    """
    if consumer_id:
        return f"vk:{name}:mapped:gateway:for:{consumer_id}"
    return f"vk:{name}:offloaded:gateway"


def parse_expose(items: Iterable[str], source: str) -> tuple[str, ...]:
    items = tuple(dict.fromkeys(items))
    for item in items:
        namespace, slash, service = item.partition("/")
        check_label(namespace, f"namespace for {source}")
        if slash:
            check_label(service, f"Service name for {source}")
    return items


def parse_link_address(text: str, source: str) -> str:
    link_address(text, source)
    return text


def link_address(text: str, source: str = "--link-address") -> tuple[str, int]:
    """Split HOST:PORT into the host and the port. Raises VkError for any other form."""
    try:
        url = urlsplit(f"//{text}")
        if re.fullmatch(r"[-\w.:\[\]]+", text, re.ASCII) and url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise VkError(
        f"{source} takes HOST:PORT and nothing else. "
        f"Write it like 192.0.2.7:{DIRECT_LINK_PORT} or [2001:db8::7]:{DIRECT_LINK_PORT}."
    )
