"""Where the specs' pods run: on the virtual node, in one of three peerings, or on the real node."""

from tests.e2e.peering.support import Installed
from tests.lab import storage
from vk.peering.names import PEERING_LABEL

FLAGS = {
    "routed": ("--network", "--routed-pod-network"),
    "pod-ips": ("--network", "--pod-ips"),
    "network": ("--network",),
    "real": None,
}
LAB_NETWORKS = {"routed": {"routed": True}, "pod-ips": {"ranges": "apart"}}
# Specs use hostPath volumes and privileged containers.
COMMON_FLAGS = ("--volumes", "--pod-security=privileged", "--yes")
DEFAULT_CLASS = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}


def lab_options(setup):
    # One spec watches with no resourceVersion, and others use host ports.
    return {"progress_notify": True, "host_ports": True} | LAB_NETWORKS.get(setup, {})


def prepare(lab, setup, pool):
    """Leave the specs one schedulable node, and return its name."""
    consumer = lab.consumer
    if setup == "real":
        storage.start(consumer)
        return consumer.node.name
    edge = Installed(lab, *FLAGS[setup], *COMMON_FLAGS, replicas=1)
    edge.peer(offload=pool.names)
    pool.remember_grants()
    consumer.patch("storageclass", edge.name, {"metadata": DEFAULT_CLASS})
    consumer.patch("node", consumer.node.name, {"spec": {"unschedulable": True}})
    consumer.patch("node", edge.name, {"spec": {"taints": None}})
    return edge.name


def save_logs(lab, folder):
    """Of vk, its gateways and its routers."""
    for cluster in (lab.consumer, lab.provider):
        for pod in cluster.list("pod", labels=f"{PEERING_LABEL},app.kubernetes.io/component"):
            meta = pod["metadata"]
            log = cluster.try_kubectl("logs", f"--namespace={meta['namespace']}", meta["name"])
            (folder / f"{cluster.name}-{meta['name']}.log").write_text(log.stdout)
