"""A consumer Service's endpoints in each cluster, from the consumer's objects. Pure functions."""

import random
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime

import msgspec

from vk.copies import marks, placeholders
from vk.copies.references import served_ports
from vk.gateway import ingress
from vk.gateway.addresses import all_canonical, canonical
from vk.gateway.directory import (
    MAX_ADDRESSES_EACH,
    MAX_PORT,
    Endpoint,
    Port,
    Service,
    Target,
    endpoint_name,
)
from vk.gateway.objects import metadata, pick
from vk.kube.resources import Json
from vk.kube.status import condition, deleting, finished
from vk.peering.network import (
    DNS_ANNOTATION,
    GATEWAY_LABEL,
    HOSTS_ANNOTATION,
    IGNORE_POLICY_ANNOTATION,
)

FALLBACKS = 2  # How many other endpoints are tried when the one that was asked for is gone.

_SERVICE_FIELDS = (
    *("type", "clusterIP", "clusterIPs", "ipFamilies", "externalName"),
    *("selector", "ports", "publishNotReadyAddresses", "internalTrafficPolicy"),
    *("sessionAffinity", "sessionAffinityConfig"),
)


def trim_service(service: Json) -> Json:
    spec = pick(service["spec"], *_SERVICE_FIELDS)
    balancers = ((service.get("status") or {}).get("loadBalancer") or {}).get("ingress") or []
    external = [*(service["spec"].get("externalIPs") or []), *(b.get("ip", "") for b in balancers)]
    return {
        "metadata": metadata(service, IGNORE_POLICY_ANNOTATION),
        "spec": spec,
        "external": all_canonical(external),
    }


def trim_node(node: Json) -> Json:
    listed = (node.get("status") or {}).get("addresses") or []
    return {
        "metadata": pick(node["metadata"], "name", "resourceVersion"),
        "addresses": all_canonical(each["address"] for each in listed),
        "ranges": (node.get("spec") or {}).get("podCIDRs") or [],
    }


def trim_slice(endpoint_slice: Json) -> Json:
    fields = pick(endpoint_slice, "addressType", "ports", "endpoints")
    return {"metadata": metadata(endpoint_slice), **fields}


def trim_pod(pod: Json) -> Json:
    """Reduce a pod of either cluster to the fields that the gateway uses, in a flat shape."""
    spec, meta = pod["spec"], metadata(pod, marks.UID, marks.NAME, DNS_ANNOTATION, HOSTS_ANNOTATION)
    ports = served_ports(spec)
    # A finished pod still shows its address, which may be another pod's by now.
    has_own_address = not finished(pod) and not spec.get("hostNetwork")
    reported = [] if spec.get("hostNetwork") else (pod.get("status") or {}).get("podIPs") or []
    addresses = all_canonical(each["ip"] for each in reported)
    return {
        "metadata": meta,
        **pick(spec, "nodeName", "hostname", "subdomain"),
        "ports": [(p.get("name", ""), p["protocol"], p["containerPort"]) for p in ports],
        "hostPorts": [
            (p.get("hostIP", ""), p["protocol"], p["hostPort"])
            for p in ports
            if p.get("hostPort") and has_own_address
        ],
        "addresses": addresses if has_own_address else [],
        **({"lastAddresses": addresses, "endedAt": _ended_at(pod)} if finished(pod) else {}),
        "finished": finished(pod),
        "ready": condition(pod, "Ready").get("status") == "True",
        **({} if _has_sandbox(pod) else {"unstarted": True}),
        "offloaded": bool(marks.record_on(pod))
        and has_own_address
        and not placeholders.is_placeholder(pod),
        **({"cilium": True} if ingress.is_cilium_agent(pod) else {}),
        **({"image": _image_for_any_pod(spec)} if GATEWAY_LABEL in meta["labels"] else {}),
    }


def _has_sandbox(pod: Json) -> bool:
    """Whether the pod's kubelet has set up its network, so that the pod has an IP address."""
    is_pending = (pod.get("status") or {}).get("phase", "Pending") == "Pending"
    return not is_pending or condition(pod, "PodReadyToStartContainers").get("status") == "True"


def _ended_at(pod: Json) -> float:
    """Return when a finished pod's last container ended, in Unix time, or 0 if that is unknown."""
    states = (each.get("state") or {} for each in pod["status"].get("containerStatuses") or [])
    last = max((each.get("terminated", {}).get("finishedAt") or "" for each in states), default="")
    return datetime.fromisoformat(last).timestamp() if last else 0


def _image_for_any_pod(spec: Json) -> str:
    """Return a gateway pod's image, or "" if other pods might be unable to pull or run it."""
    own: Json = next((each for each in spec["containers"] if each.get("name") == "vk"), {})
    limited = spec.get("imagePullSecrets") or spec.get("nodeSelector")
    return "" if limited or own.get("imagePullPolicy") == "Never" else str(own.get("image", ""))


def ports_of(holder: Json) -> list[Port]:
    """Return the valid ports of a Service's spec, or of a slice."""
    return [
        Port(each.get("name") or "", each.get("protocol") or "TCP", each["port"])
        for each in holder.get("ports") or []
        if 0 < (each.get("port") or 0) <= MAX_PORT  # The API takes any number in a slice.
    ]


def describe(service: Json, endpoints: list[Endpoint]) -> Service:
    """Convert a trimmed Service to its directory entry, with these endpoints."""
    spec = service["spec"]
    affinity = (spec.get("sessionAffinityConfig") or {}).get("clientIP") or {}
    return Service(
        service["metadata"]["namespace"],
        service["metadata"]["name"],
        ports_of(spec),
        endpoints,
        cluster_ip=spec.get("clusterIP", ""),
        external_name=spec.get("externalName", "") if spec["type"] == "ExternalName" else "",
        session_affinity=spec.get("sessionAffinity") or "None",
        affinity_seconds=affinity.get("timeoutSeconds") or msgspec.UNSET,
        node_local=spec.get("internalTrafficPolicy") == "Local" or msgspec.UNSET,
    )


def of_offloaded_pod(service: Json, pod: Json) -> Endpoint:
    """Return the endpoint that the EndpointSlice controller would make for an offloaded pod.

    The endpoint has no address.
    """
    spec, meta = service["spec"], pod["metadata"]
    named = {(name, protocol): number for name, protocol, number in pod["ports"]}
    ports = []
    for each in spec.get("ports") or []:
        target = each.get("targetPort", each["port"])
        number = named.get((target, each["protocol"])) if isinstance(target, str) else target
        if number:
            ports.append(Port(each.get("name", ""), each["protocol"], number))
    is_member = pod.get("subdomain") == service["metadata"]["name"]
    is_published = spec.get("publishNotReadyAddresses") and "unstarted" not in pod
    return Endpoint(
        endpoint_name(meta["uid"]),
        ports,
        ready=bool(is_published or (pod["ready"] and not deleting(pod))),
        serving=pod["ready"],
        terminating=deleting(pod),
        hostname=pod.get("hostname", "") if is_member else "",
        other_ports=_other_ports(service, pod),
        target_ref={"kind": "Pod", **pick(meta, "namespace", "name", "uid")},
    )


def in_slices(
    service: Json, slices: Iterable[Json], pods: Mapping[str, Json], *, routed: bool
) -> list[Endpoint]:
    """Return the endpoints that the Service's slices list. A dual-stack pod appears once."""
    found: dict[str, Endpoint] = {}
    for endpoint_slice in slices:
        if endpoint_slice["addressType"] == "FQDN" or ingress.is_for_ingress(endpoint_slice):
            continue
        ports = ports_of(endpoint_slice)
        for each in endpoint_slice.get("endpoints") or []:
            if not (address := _address(each)):
                continue
            conditions = each.get("conditions") or {}
            reference = each.get("targetRef") or {}
            is_pod = reference.get("kind") == "Pod"
            identity = reference.get("uid", address) if is_pod else f"{address} {ports}"
            name = endpoint_name(identity)
            earlier = found[name].addresses if name in found else []
            ready = conditions.get("ready") is not False
            found[name] = Endpoint(
                name,
                ports,
                ready=ready,
                serving=conditions.get("serving", ready),
                terminating=bool(conditions.get("terminating")),
                hostname=each.get("hostname", ""),
                other_ports=_other_ports(service, pod_of(each, pods)),
                addresses=sorted({*earlier, address})[:MAX_ADDRESSES_EACH],
                routed=routed and is_pod,
                target_ref=pick(reference, "kind", "name") if is_pod else None,
            )
    return [found[name] for name in sorted(found)]


def pod_of(listed: Json, pods: Mapping[str, Json]) -> Json | None:
    """Return the pod that a slice's entry names. The slice's author may have named any pod."""
    return pods.get((listed.get("targetRef") or {}).get("name", ""))


def _address(listed: Json) -> str | None:
    """Return the first address of a slice's entry. Like kube-proxy, ignore the others."""
    return canonical((listed.get("addresses") or [""])[0])


def unusable(endpoint_slice: Json) -> str | None:
    """Return why `in_slices` leaves out part of this slice, or None."""
    name, listed = endpoint_slice["metadata"]["name"], endpoint_slice.get("endpoints") or []
    if endpoint_slice["addressType"] == "FQDN" and not ingress.is_for_ingress(endpoint_slice):
        return f"the EndpointSlice {name} lists names. Use a Service of type ExternalName"
    if not all(map(_address, listed)):
        return f"the EndpointSlice {name} has an address that is no IP address"
    if len(ports_of(endpoint_slice)) < len(endpoint_slice.get("ports") or []):
        return f"the EndpointSlice {name} has a port without a number from 1 to {MAX_PORT}"
    return None


def _other_ports(service: Json, pod: Json | None) -> list[Port]:
    """Return all the ports that the pod declares, if the Service is headless.

    A client dials such a pod by its address, and so on any of those ports.
    """
    return [Port(*each) for each in pod["ports"]] if pod and is_headless(service) else []


def is_headless(service: Json) -> bool:
    return bool(service["spec"].get("clusterIP") == "None")


def for_provider(service: Service, is_offered: Callable[[str], bool] = lambda _: False) -> Service:
    """Return the Service without pod references, for the provider.

    Only routed addresses stay, and members' that `is_offered` says the provider may dial.
    """

    def addresses(endpoint: Endpoint) -> list[str]:
        if endpoint.routed:
            return endpoint.addresses
        is_member = service.headless or endpoint.hostname
        return list(filter(is_offered, endpoint.addresses)) if is_member else []

    endpoints = [
        msgspec.structs.replace(each, addresses=addresses(each), target_ref=None)
        for each in service.endpoints
    ]
    return msgspec.structs.replace(service, endpoints=endpoints)


class Backends:
    """The addresses to which one Service's connections from the link may go."""

    def __init__(self, service: Service) -> None:
        # A member is dialled by its name, and no other endpoint may answer for it.
        self._has_members = service.headless or any(each.hostname for each in service.endpoints)
        self._named: dict[tuple[str, int, str], Endpoint] = {}
        self._ready: dict[tuple[int, str], list[Endpoint]] = {}
        for endpoint in service.endpoints:
            for port in endpoint.carried:
                self._named[endpoint.name, port.port, port.protocol] = endpoint
                if endpoint.ready:
                    self._ready.setdefault((port.port, port.protocol), []).append(endpoint)

    def addresses(self, target: Target) -> list[tuple[str, int]]:
        """Return the addresses for `target`, in the order in which to try them.

        The provider hears of a rollout a moment late, so other ready endpoints are fallbacks for
        one that has just gone. A Service with members has no fallbacks.
        """
        asked = self._named.get((target.endpoint, target.port, target.protocol))
        ready = [] if self._has_members else self._ready.get((target.port, target.protocol), [])
        sampled = random.sample(ready, min(len(ready), FALLBACKS + 1))
        order = [each for each in sampled if each is not asked][:FALLBACKS]
        if asked:
            order.insert(0 if asked.ready else len(order), asked)
        return [(address, target.port) for each in order for address in each.addresses]
