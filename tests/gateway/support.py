"""Objects as the API serves them, and the gateway's view of them."""

from vk.config import Options
from vk.copies import marks
from vk.gateway import endpoints, namespaces
from vk.gateway.replicas import Replica
from vk.gateway.settings import Settings
from vk.names import Peering

PEERING = Peering("edge", "c1", {"shop": "shop-edge"})


def settings(side="consumer", **options):
    return Settings(PEERING, Options(network=True, **options), side, "vk-edge", "a")


def replica(name, address="10.42.0.9", created="1", linked=True, draining=False, stale=False):
    return Replica(name, "node", (address,), created, linked, draining, stale)


def meta(name, labels=None, **more):
    return {"namespace": "shop", "name": name, "uid": f"uid-{name}", "labels": labels or {}, **more}


def service(name="web", annotations=None, **spec):
    defaults = {
        "type": "ClusterIP",
        "clusterIP": "10.43.0.5",
        "ipFamilies": ["IPv4"],
        "selector": {"app": "web"},
        "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": "web"}],
    }
    return endpoints.trim_service(
        {"metadata": meta(name, annotations=annotations), "spec": defaults | spec}
    )


def pod(name, address=None, ready=True, phase="Running", port=8080, metadata=None, **spec):
    """With an address it is on a real node, and otherwise offloaded."""
    conditions = [{"type": "Ready", "status": str(ready)}]
    if not address:
        record = str(marks.Record("shop-edge", name, "copy"))
        conditions.append({"type": marks.OFFLOADED, "status": "True", "message": record})
    ports = [{"name": "web", "protocol": "TCP", "containerPort": port}]
    defaults = {"nodeName": "real" if address else "edge", "containers": [{"ports": ports}]}
    status = {"phase": phase, "conditions": conditions, "podIPs": [{"ip": address}] * bool(address)}
    metadata = meta(name, {"app": "web"}) | (metadata or {})
    return endpoints.trim_pod({"metadata": metadata, "spec": defaults | spec, "status": status})


def listed(name, address, ready=True):
    reference = {"kind": "Pod", "name": name, "uid": f"uid-{name}"}
    endpoint = {"addresses": [address], "conditions": {"ready": ready}}
    return endpoint | ({"targetRef": reference} if name else {})


def endpoint_slice(*entries, family="IPv4", labels=None):
    return {
        "metadata": meta("web-x", {"kubernetes.io/service-name": "web"} | (labels or {})),
        "addressType": family,
        "ports": [{"name": "http", "protocol": "TCP", "port": 8080}],
        "endpoints": list(entries),
    }


def policy(direction, selector=None, rules=(), name="deny"):
    spec = {"podSelector": selector or {}, "policyTypes": [direction]}
    return {"metadata": meta(name), "spec": spec | {direction.lower(): list(rules)}}


def examine(services=None, slices=(), pods=(), policies=(), **options):
    given = services or [service()], slices, list(pods), list(policies)
    return namespaces.examine(settings(**options), *given)
