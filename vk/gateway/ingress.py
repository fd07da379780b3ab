"""How ingress controllers and service proxies read EndpointSlices. Pure functions.

A service proxy, such as kube-proxy, needs a gateway's address, as it does not translate an address
twice. An ingress controller needs an address for each pod. So a Service gets slices of both sorts,
and each sort is hidden from the readers that it would mislead.
"""

from collections import Counter

from vk.kube.resources import Json
from vk.peering.network import GATEWAY_MANAGER, is_gateways_port

_PROXY_LABEL = "service.kubernetes.io/service-proxy-name"
# kube-proxy does not watch a slice with these. Which of them counts depends on its version.
NOT_FOR_PROXIES = {_PROXY_LABEL: GATEWAY_MANAGER, "service.kubernetes.io/headless": ""}


def is_for_ingress(endpoint_slice: Json) -> bool:
    """True if some peering's gateway wrote the slice to give a pod an address of its own."""
    return bool(endpoint_slice["metadata"]["labels"].get(_PROXY_LABEL) == GATEWAY_MANAGER)


def is_cilium_agent(pod: Json) -> bool:
    """True for a pod of Cilium, whose service proxy does not heed NOT_FOR_PROXIES."""
    labels = pod["metadata"].get("labels") or {}
    return bool(labels.get("k8s-app") == "cilium" and pod["spec"].get("hostNetwork"))


def nginx_dials_target_ports(service: Json) -> bool:
    """True if ingress-nginx would dial a port that the Service's slices do not list.

    For each port in a slice that has another name than the one it wants, it dials the Service's
    numeric targetPort. At a gateway's address, that is some other port.
    """
    ports = service["spec"].get("ports") or []
    counts = Counter(each["protocol"] for each in ports)
    return any(counts[p["protocol"]] > 1 and isinstance(p.get("targetPort", 0), int) for p in ports)


def nginx_would_reach_gateway(service: Json) -> bool:
    """True if one of the Service's numeric targetPorts is a port that a gateway may listen on."""
    targets = (each.get("targetPort") for each in service["spec"].get("ports") or [])
    return any(isinstance(each, int) and is_gateways_port(each) for each in targets)


def hidden_from_nginx(service_name: str) -> str:
    """Return a start for a slice's name that ingress-nginx does not take for this Service's.

    It reads only the slices whose names start as the Service's does.
    """
    return f"{'for' if service_name.startswith('v') else 'vk'}-{service_name}"
