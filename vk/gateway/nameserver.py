"""Keeps running pods' nameserver addresses leading to the gateway. Pure functions."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from vk.copies.marks import digest
from vk.gateway.addresses import canonical
from vk.gateway.slices import cluster_ips
from vk.kube.resources import SERVICES, Json
from vk.peering.network import DNS_PORT, SERVICE_LABEL

PORT = 53
LABEL = "vk/nameserver"  # Marks a Service that is useful only with the ClusterIP it asks for.
MAX_EARLIER = 4  # Each takes a ClusterIP, and a guest can write any address on its pods.


def earlier_addresses(own: Json | None, asked: Counter[str]) -> list[Json]:
    """Return a Service for each earlier ClusterIP of the gateway that pods still use for DNS.

    The gateway's Service, `own`, gets a new ClusterIP when Helm or a GitOps tool recreates it.
    `asked` counts the pods that use each nameserver address.
    """
    if not own:
        return []  # These Services would take the address that `own` is about to get back.
    ports = [
        {"name": each.lower(), "protocol": each, "port": PORT, "targetPort": DNS_PORT}
        for each in ("UDP", "TCP")
    ]
    lost = [a for a, _ in asked.most_common() if a == canonical(a) and a not in cluster_ips(own)]
    meta = {"namespace": own["metadata"]["namespace"], "labels": {LABEL: "true"}}
    spec = {"selector": own["spec"].get("selector") or {}, "ports": ports}
    return [
        SERVICES.new(meta | {"name": f"dns-{digest(each)}"}, spec=spec | {"clusterIP": each})
        for each in lost[:MAX_EARLIER]
    ]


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

    def names(holder: Json, number: int) -> set[str]:
        """Return the names of a Service's or slice's ports with this protocol and number."""
        ports = holder.get("ports") or []
        return {
            p.get("name", "") for p in ports if (p["protocol"], p.get("port")) == (protocol, number)
        }

    return any(
        endpoint["addresses"][0] in replicas
        for each in slices
        if each["metadata"]["labels"].get(SERVICE_LABEL) == service["metadata"]["name"]
        if names(each, DNS_PORT) & names(service["spec"], PORT)
        for endpoint in each.get("endpoints") or []
        if (endpoint.get("conditions") or {}).get("ready") is not False
    )
