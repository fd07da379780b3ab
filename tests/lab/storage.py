"""A cluster's StorageClasses, and the provisioners behind them."""

import json
import sys

from tests.lab import provisioner, tools
from tests.lab.manifests import LAB_IMAGE, resource
from tests.lab.server import API_PORT, flags

DEFAULT_CLASS = "standard"
LOCAL_PATH = "local-path"


def storage_class(name, **fields):
    """By default it is the lab's provisioner's, and waits for a pod."""
    defaults = {"provisioner": provisioner.NAME, "volumeBindingMode": "WaitForFirstConsumer"}
    return resource("storage.k8s.io/v1", "StorageClass", name, **defaults | fields)


def start(cluster):
    """Give the cluster a default class that can expand its volumes."""
    default = storage_class(DEFAULT_CLASS, allowVolumeExpansion=True)
    default["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
    cluster.apply(default)
    url = f"https://{cluster.control_host.ip()}:{API_PORT}"
    keys = cluster.server_ca.cert, cluster.admin.cert, cluster.admin.key
    command = [sys.executable, "-I", provisioner.__file__, url, *keys, _folder(cluster, "volumes")]
    cluster.sandbox.spawn(f"{cluster.name}-provisioner", cluster.node.name, *command)


def start_local_path(cluster):
    """Run k3s's own provisioner, behind the class `local-path`."""
    daemon, namespace = f"{cluster.name}-{LOCAL_PATH}", "kube-system"
    if daemon in cluster.sandbox.running():
        return
    program = tools.local_path_provisioner()
    paths = [str(_folder(cluster, LOCAL_PATH))]
    helper = {"containers": [{"name": "helper-pod", "image": LAB_IMAGE}]}
    files = {
        "config.json": json.dumps(
            {"nodePathMap": [{"node": "DEFAULT_PATH_FOR_NON_LISTED_NODES", "paths": paths}]}
        ),
        "helperPod.yaml": json.dumps(resource("v1", "Pod", "helper-pod", spec=helper)),
        "setup": 'mkdir -m 0777 -p "$VOL_DIR"',
        "teardown": 'rm -rf "$VOL_DIR"',
    }
    cluster.apply(
        resource("v1", "ConfigMap", "local-path-config", namespace, data=files),
        storage_class(LOCAL_PATH, provisioner="rancher.io/local-path"),
    )
    settings = flags(
        kubeconfig=cluster.folder / "kubeconfig",
        namespace=namespace,
        helper_image=LAB_IMAGE,
        service_account_name="default",
    )
    cluster.sandbox.spawn(daemon, cluster.node.name, program, "start", *settings)


def _folder(cluster, name):
    """It is in memory, and outlasts a restart of the node."""
    return cluster.sandbox.folder / "data" / f"{cluster.name}-{name}"
