from vk.kube.cache import key_of
from vk.peering.names import Peering
from vk.reflect.volumes import objects

PEERING = Peering("edge", "consumer-1", {"default": "default-edge"}, volumes=True)


def storage_class(policy="Delete", **fields):
    return {
        "metadata": {"name": "edge"},
        "provisioner": "edge.vk",
        "reclaimPolicy": policy,
        "volumeBindingMode": "WaitForFirstConsumer",
    } | fields


def claim(name="data", metadata=None, size="1Gi", **spec):
    defaults = {
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Filesystem",
        "storageClassName": "edge",
        "resources": {"requests": {"storage": size}},
    }
    meta = {"namespace": "default", "name": name, "uid": f"uid-{name}"} | (metadata or {})
    return {"metadata": meta, "spec": defaults | spec, "status": {"phase": "Pending"}}


def bound(name="data", policy="Delete", shared=None):
    """A claim, its volume and the provider's claim, as they are once a pod has used them."""
    local_claim = claim(name)
    remote_claim = objects.new_claim(local_claim, PEERING, None)
    remote_claim["metadata"]["uid"] = f"their-{name}"
    del remote_claim["metadata"]["annotations"][objects.PROVISIONING]
    if shared:
        remote_claim["metadata"] |= {"name": shared, "labels": {"vk/shared": "true"}}
    backing = objects.Backing(key_of(remote_claim), bool(shared), remote_claim["metadata"]["uid"])
    volume = objects.new_volume(local_claim, storage_class(policy), backing, "edge")
    volume["status"] = {"phase": "Bound"}
    local_claim["spec"]["volumeName"] = volume["metadata"]["name"]
    for each in (local_claim, remote_claim):
        each["status"] = {"phase": "Bound", "capacity": {"storage": "1Gi"}}
    return local_claim, volume, remote_claim
