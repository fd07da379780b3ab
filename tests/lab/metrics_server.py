"""The real metrics-server, as a process on a node, with its usual flags and rights.

It dials nodes directly, so give vk `--node-ip` with `lab.workstation_ip`.
"""

from tests.lab import tools
from tests.lab.manifests import condition, resource
from tests.lab.server import flags

NAME, NAMESPACE, PORT = "metrics-server", "kube-system", 4443
RBAC = "rbac.authorization.k8s.io"
API_SERVICE = "v1beta1.metrics.k8s.io"


def start(cluster):
    daemon = f"{cluster.name}-{NAME}"
    if daemon in cluster.sandbox.running():
        return
    program = tools.metrics_server()
    cluster.apply(*_rights(), namespace=NAMESPACE)
    token = cluster.token(NAME, NAMESPACE)
    kubeconfig = cluster.write_kubeconfig(cluster.folder / f"{NAME}.kubeconfig", token=token)
    settings = flags(
        kubeconfig=kubeconfig,
        authentication_kubeconfig=kubeconfig,
        authorization_kubeconfig=kubeconfig,
        cert_dir=cluster.folder / NAME,
        secure_port=PORT,
        kubelet_preferred_address_types="InternalIP,ExternalIP,Hostname",
        kubelet_use_node_status_port=True,
        metric_resolution="10s",  # The least that it accepts.
        kubelet_request_timeout="5s",
    )
    cluster.sandbox.spawn(daemon, cluster.node.name, program, *settings)
    cluster.apply(*_registration(cluster.node.ip), namespace=NAMESPACE)
    cluster.sandbox.wait_for(
        lambda: condition(cluster.get("apiservice", API_SERVICE), "Available")["status"] == "True",
        f"the metrics API of {cluster.name}",
        daemon,
    )


def _rights():
    def binding(kind, role):
        return resource(
            f"{RBAC}/v1",
            f"{kind}Binding",
            f"{NAME}:{role}",
            roleRef={"apiGroup": RBAC, "kind": kind, "name": role},
            subjects=[{"kind": "ServiceAccount", "name": NAME, "namespace": NAMESPACE}],
        )

    rules = [
        {"apiGroups": [""], "resources": ["nodes/metrics"], "verbs": ["get"]},
        {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["get", "list", "watch"]},
    ]
    return [
        resource("v1", "ServiceAccount", NAME),
        resource(f"{RBAC}/v1", "ClusterRole", f"system:{NAME}", rules=rules),
        binding("ClusterRole", f"system:{NAME}"),
        binding("ClusterRole", "system:auth-delegator"),
        binding("Role", "extension-apiserver-authentication-reader"),
    ]


def _registration(ip):
    subset = {"addresses": [{"ip": ip}], "ports": [{"name": "https", "port": PORT}]}
    api = {
        "group": "metrics.k8s.io",
        "version": "v1beta1",
        "service": {"name": NAME, "namespace": NAMESPACE},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    return [
        resource("v1", "Service", NAME, spec={"ports": [{"name": "https", "port": 443}]}),
        resource("v1", "Endpoints", NAME, subsets=[subset]),
        resource("apiregistration.k8s.io/v1", "APIService", API_SERVICE, spec=api),
    ]
