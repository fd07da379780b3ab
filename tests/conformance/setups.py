"""Where the specs' pods run: on the virtual node, in one of three peerings, or on the real node."""

from tests.e2e.peering.support import Installed
from tests.lab import storage
from tests.lab.manifests import resource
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


def prepare(lab, setup, pool, *, schedulable):
    """Make the specs' node, cordon any other, and return its name."""
    consumer = lab.consumer
    if setup == "real":
        storage.start(consumer)
        return consumer.node.name
    edge = Installed(lab, *FLAGS[setup], *COMMON_FLAGS, replicas=1)
    edge.peer(offload=pool.names)
    pool.remember_grants()
    consumer.patch("storageclass", edge.name, {"metadata": DEFAULT_CLASS})
    consumer.patch("node", consumer.node.name, {"spec": {"unschedulable": True}})
    consumer.patch("node", edge.name, {"spec": {"taints": None, "unschedulable": not schedulable}})
    return edge.name


def pods_on_the_real_node(setup, *, policies):
    """The names of the specs' pods that stay in the consumer, so that probes cross the gateways.

    A NetworkPolicy spec has the pods a, b and c in each namespace. Its probe is a bare handshake,
    which the gateways can refuse to a client only with --pod-ips.
    """
    return {"b"} if policies and setup == "pod-ips" else set()


def bind_pending(consumer, namespaces, node, staying):
    """Bind each new pod to `node`, or to the real node if its name is in `staying`."""
    for pod in consumer.list("pod", fields="spec.nodeName="):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        if namespace in namespaces and "deletionTimestamp" not in pod["metadata"]:
            target = {"name": consumer.node.name if name in staying else node}
            binding = resource("v1", "Binding", name, target=target)
            consumer.request("POST", f"{consumer.path('pod', name, namespace)}/binding", binding)


def save_logs(lab, folder):
    """Of vk, its gateways and its routers."""
    for cluster in (lab.consumer, lab.provider):
        for pod in cluster.list("pod", labels=f"{PEERING_LABEL},app.kubernetes.io/component"):
            meta = pod["metadata"]
            log = cluster.try_kubectl("logs", f"--namespace={meta['namespace']}", meta["name"])
            (folder / f"{cluster.name}-{meta['name']}.log").write_text(log.stdout)
