"""Objects as the API serves them, and the gateway's view of them."""

from vk.copies import marks
from vk.gateway import endpoints, namespaces
from vk.gateway.access import Access
from vk.gateway.addresses import Addresses
from vk.gateway.pods import Pods
from vk.gateway.replicas import Replica
from vk.gateway.settings import Settings
from vk.kube.cache import key_of
from vk.link.relay import Refused
from vk.peering.config import Options
from vk.peering.names import Peering
from vk.policies.spec import parse_all

PEERING = Peering("edge", "c1", {"shop": "shop-edge"})


def settings(side="consumer", **options):
    return Settings(PEERING, Options(network=True, **options), side, "vk-edge", "a")


def replica(name, address="10.42.0.9", created="1", linked=True, draining=False, stale=False):
    return Replica(name, "node", (address,), created, linked, draining, stale)


def meta(name, labels=None, **more):
    return {"namespace": "shop", "name": name, "uid": f"uid-{name}", "labels": labels or {}, **more}


def service(name="web", annotations=None, status=None, **spec):
    defaults = {
        "type": "ClusterIP",
        "clusterIP": "10.43.0.5",
        "ipFamilies": ["IPv4"],
        "selector": {"app": "web"},
        "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": "web"}],
    }
    return endpoints.trim_service(
        {"metadata": meta(name, annotations=annotations), "spec": defaults | spec, "status": status}
    )


def pod(
    name, address=None, ready=True, phase="Running", port=8080, metadata=None, conditions=(), **spec
):
    """With an address it is on a real node, and otherwise offloaded."""
    conditions = [{"type": "Ready", "status": str(ready)}, *conditions]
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
    given = services or [service()], slices, list(pods), parse_all(policies)
    return namespaces.examine(settings(**options), "shop", *given)


GATEWAY, NODE = "10.42.0.9", "192.0.2.10"


def moved(obj, namespace):
    """The same object in another namespace."""
    uid = f"{namespace}-{obj['metadata']['uid']}"
    return obj | {"metadata": obj["metadata"] | {"namespace": namespace, "uid": uid}}


class Consumer:
    """The consumer's gateway in a cluster with one node and these trimmed objects."""

    def __init__(self, services=(), slices=(), pods=(), policies=(), given=None, **options):
        self.reported = []
        addresses, tables = Addresses(), {}
        given = given or settings(**options)
        status = {"addresses": [{"address": NODE}, {"address": "real"}]}
        spec = {"podCIDRs": ["10.42.0.0/24", "fd42::/64"]}
        node = endpoints.trim_node({"metadata": {"name": "real"}, "spec": spec, "status": status})
        addresses.set_node(key_of(node), node)
        for each in services:
            addresses.set_service(key_of(each), each)
        for each in pods:
            addresses.set_pod(key_of(each), each)
        exported = [each for each in services if namespaces.is_exported(given, *key_of(each))]
        for name in {*given.peering.namespaces, *(key_of(o)[0] for o in (*exported, *policies))}:
            kinds = (exported, slices, pods, policies)
            *own, rules = ([each for each in kind if key_of(each)[0] == name] for kind in kinds)
            tables[name] = namespaces.examine(given, name, *own, parse_all(rules))
        self.addresses = addresses
        self.pods = Pods(PEERING.name, {key_of(each): each for each in pods}.get)
        for each in pods:
            self.pods.changed(None, each)
        self.access = Access(
            given,
            addresses,
            tables,
            self.pods,
            lambda name: {"kubernetes.io/metadata.name": name},
            lambda: {GATEWAY},
            lambda: {"vk-other"},
            self.reported.append,
        )
        self.exported, self.remotes, self.problems = self.access.carried()

    def reaches(self, target, client="shop/far"):
        """The addresses that the gateway would dial, or why it refuses."""
        try:
            return [each for each, _ in self.access.resolve(str(target), target.protocol, client)]
        except Refused as error:
            return error.reason
