"""Keeps running pods' nameserver addresses leading to the gateway. Pure functions."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from vk.copies.marks import digest
from vk.gateway.addresses import canonical
from vk.gateway.slices import cluster_ips
from vk.kube.resources import SERVICES, Json
from vk.peering.network import DNS_HIGH_PORT, DNS_PORT, DNS_PORT_NAME, SERVICE_LABEL

PORT = 53
LABEL = "vk/nameserver"  # Marks a Service that is useful only with the ClusterIP it asks for.
MOVE_ANNOTATION = "vk/move-dns-port"  # With it, the chart asks for `with_port_moved`.
MAX_EARLIER = 4  # Each takes a ClusterIP, and a guest can write any address on its pods.


def earlier_addresses(own: Json | None, asked: Counter[str]) -> list[Json]:
    """Return a Service for each earlier ClusterIP of the gateway that pods still use for DNS.

    The gateway's Service, `own`, gets a new ClusterIP when Helm or a GitOps tool recreates it.
    `asked` counts the pods that use each nameserver address.
    """
    if not own:
        return []  # These Services would take the address that `own` is about to get back.
    ports = [
        {"name": each.lower(), "protocol": each, "port": PORT, "targetPort": target}
        for each, target in (("UDP", DNS_PORT_NAME), ("TCP", DNS_HIGH_PORT))
    ]
    lost = [a for a, _ in asked.most_common() if a == canonical(a) and a not in cluster_ips(own)]
    meta = {"namespace": own["metadata"]["namespace"], "labels": {LABEL: "true"}}
    spec = {"selector": own["spec"].get("selector") or {}, "ports": ports}
    return [
        SERVICES.new(meta | {"name": f"dns-{digest(each)}"}, spec=spec | {"clusterIP": each})
        for each in lost[:MAX_EARLIER]
    ]


def with_port_moved(own: Json) -> Json | None:
    """Return the gateway's Service with its UDP port leading to DNS_PORT, or None if not due.

    An upgrade from an earlier chart leaves that to the first new replica. A rollback takes the
    annotation away, and must not be undone by replicas that are about to go.
    """
    if MOVE_ANNOTATION not in (own["metadata"].get("annotations") or {}):
        return None
    ports = [
        each | {"targetPort": DNS_PORT_NAME} if each["protocol"] == "UDP" else each
        for each in own["spec"]["ports"]
    ]
    return own | {"spec": own["spec"] | {"ports": ports}} if ports != own["spec"]["ports"] else None


def fault(
    own: Json | None,
    asked: Iterable[str],
    services: Sequence[Json],
    slices: Sequence[Json],
    replicas: Collection[str],
) -> str | None:
    """Return why some pod's DNS queries do not reach a gateway replica, or None.

    `services` and `slices` are those of the gateway's namespace. The check reads these objects, as
    kube-proxy does, because a pod that dials its own Service may not get through.
    """
    for address in sorted({*asked, *cluster_ips(own)[:1]}):
        service = next((each for each in services if address in cluster_ips(each)), None)
        if not service:
            return f"pods have the nameserver {address}, which no Service of the gateway has"
        for protocol in ("UDP", "TCP"):
            if not _leads_to(service, protocol, slices, replicas):
                return (
                    f"{protocol} port {PORT} of the Service {service['metadata']['name']}, "
                    "which is pods' nameserver, leads to no ready gateway"
                )
    return None if cluster_ips(own) else "the gateway's Service, which is pods' nameserver, is gone"


def _leads_to(
    service: Json, protocol: str, slices: Iterable[Json], replicas: Collection[str]
) -> bool:
    """True if the Service's DNS port has a ready endpoint among the `replicas` addresses."""

    served = [DNS_HIGH_PORT, DNS_PORT] if protocol == "UDP" else [DNS_HIGH_PORT]

    def names(holder: Json, *numbers: int) -> set[str]:
        """Return the names of a Service's or slice's ports with this protocol and such a number."""
        ports = [p for p in holder.get("ports") or [] if p["protocol"] == protocol]
        return {p.get("name", "") for p in ports if p.get("port") in numbers}

    return any(
        endpoint["addresses"][0] in replicas
        for each in slices
        if each["metadata"]["labels"].get(SERVICE_LABEL) == service["metadata"]["name"]
        if names(each, *served) & names(service["spec"], PORT)
        for endpoint in each.get("endpoints") or []
        if (endpoint.get("conditions") or {}).get("ready") is not False
    )
