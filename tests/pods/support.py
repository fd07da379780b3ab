from vk.copies.marks import gated
from vk.peering.names import Peering
from vk.pods.translate import Destination, translate

PEERING = Peering("edge", "consumer-1", {"default": "default-edge"})
DESTINATION = Destination(PEERING, ("192.0.2.1", 6443))
NOW = "2030-01-01T00:00:00Z"
LATER = "2030-01-01T00:05:00Z"


def pod(metadata=None, status=None, container=None, **spec):
    return {
        "metadata": {"namespace": "default", "name": "web", "uid": "u1"} | (metadata or {}),
        "spec": {
            "nodeName": "edge",
            "restartPolicy": "Always",
            "containers": [{"name": "main", "image": "app:1"} | (container or {})],
            **spec,
        },
        "status": status or {"phase": "Pending", "qosClass": "BestEffort"},
    }


def mounting(*volumes, **spec):
    """A pod whose container mounts each of the volumes."""
    mounts = [{"name": each["name"], "mountPath": f"/{each['name']}"} for each in volumes]
    return pod(container={"volumeMounts": mounts}, volumes=list(volumes), **spec)


def copy_of(original, metadata=None, status=None):
    """As the provider stores it."""
    copy = translate(original, DESTINATION)
    copy["metadata"] |= {"uid": "c1"} | (metadata or {})
    if not gated(copy):
        copy["spec"]["nodeName"] = "provider-node"
    return copy | {"status": status or {"phase": "Pending"}}
