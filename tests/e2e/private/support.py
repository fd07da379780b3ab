"""A peering whose provider takes no connection from the consumer, and what must work in it."""

import json
import random
import re
import urllib.request
from contextlib import contextmanager

from tests.e2e.peering.support import PEER_SECONDS, Installed, secret_data
from tests.e2e.volumes.support import claim, using
from tests.e2e.workloads.support import main_status
from tests.lab import manifests, unique, wait_for
from tests.lab.manifests import resource

SERVE = "echo hello; hostname >/tmp/index.html; httpd -p 8080 -h /tmp"
ECHO = "while read line; do echo got $line; done"


@contextmanager
def private(lab, *flags, **values):
    """An Installed, not yet peered, behind the provider's firewall."""
    with (
        lab.firewall(lab.consumer, lab.provider),
        Installed(lab, *flags, **{"lingerSeconds": 0} | values) as edge,
    ):
        try:
            yield edge
        except BaseException:
            show_logs(edge)
            raise


def admin_of(cluster):
    """A function that runs vk with this cluster's kubeconfig and no other."""
    lab = cluster.lab
    path = cluster.write_kubeconfig(lab.folder / unique("kubeconfig"), "admin")

    def vk(*arguments, **keywords):
        env = {"KUBECONFIG": str(path)}
        return lab.run("vk", *arguments, env=env, timeout=PEER_SECONDS, **keywords)

    return vk


def show_logs(edge):
    for cluster in (edge.consumer, edge.provider):
        for pod in cluster.list("pod", labels="app.kubernetes.io/name=vk"):
            place = "-n", pod["metadata"]["namespace"], pod["metadata"]["name"]
            print(*place, cluster.try_kubectl("logs", "--tail=25", *place).stdout, sep="\n")


def agents(edge):
    labels = "app.kubernetes.io/component=agent"
    return edge.provider.list("pod", edge.homes["provider"], labels=labels)


def secret(edge, side, suffix):
    """The data of that release's Secret vk-NAME-SUFFIX."""
    return secret_data(getattr(edge, side), f"vk-{edge.name}-{suffix}", edge.homes[side])


def report(edge):
    node = edge.consumer.get("node", edge.name)
    return json.loads(node["metadata"]["annotations"]["vk/report"])


def link_condition(edge):
    return next(each for each in report(edge)["conditions"] if each["type"] == "ApiLinkReady")


def container_of(edge, pod):
    """What would change if the pod were evicted, or its container restarted."""
    found = edge.consumer.wait_ready("pod", pod, edge.namespace)
    assert "deletionTimestamp" not in found["metadata"]
    return found["metadata"]["uid"], main_status(found)["containerID"]


def start_server(edge, name, **spec):
    """Start a pod that prints `hello` and serves its name, with a Service of that name."""
    service = {"selector": {"app": name}, "ports": [{"port": 8080}]}
    edge.consumer.apply(
        resource("v1", "Service", name, spec=service),
        manifests.pod(name, SERVE, metadata={"labels": {"app": name}}, **spec),
        namespace=edge.namespace,
    )


def reaches(edge, client, server):
    page = edge.kubectl("exec", client, "--", "timeout", "5", "wget", "-qO-", f"{server}:8080")
    return page == f"{server}\n"


def all_features(edge):
    return "--network", "--volumes", f"--place={edge.namespace}=overflow", "--node-label=site=far"


def check_features(edge, folder):
    """Of a peering with `all_features`."""
    consumer, namespace, remote = edge.consumer, edge.namespace, {"runtimeClassName": edge.name}
    consumer.create(claim("data", edge.name), namespace)
    start_server(edge, "near")
    start_server(edge, "far", **remote)
    once = manifests.pod(
        "job", "echo done >/data/file; cat /data/file", idle=False, **using("data")
    )
    job = resource("batch/v1", "Job", "job", spec={"template": {"spec": once["spec"] | remote}})
    # Only the webhook can send this one there: it names no RuntimeClass, and fits no real node.
    selector = {"site": "far"}
    echo = manifests.pod("echo", ECHO, container={"stdin": True}, nodeSelector=selector)
    consumer.apply(job, echo, namespace=namespace)
    for name in ("near", "far", "echo"):
        consumer.wait_ready("pod", name, namespace)

    edge.check_streams("far")
    with consumer.start_kubectl("attach", "-qi", "-n", namespace, "echo") as attached:
        attached.stdin.write(b"this\n")
        attached.stdin.flush()
        assert attached.stdout.readline() == b"got this\n"
    (folder / "there").write_bytes(data := random.Random(1).randbytes(4 << 20))
    edge.kubectl("cp", folder / "there", "far:/tmp/file")
    edge.kubectl("cp", "far:/tmp/file", folder / "back")
    assert (folder / "back").read_bytes() == data
    with consumer.start_kubectl("port-forward", "-n", namespace, "far", ":8080") as forward:
        port = re.search(rb":(\d+) ->", forward.stdout.readline())[1].decode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=30) as page:
            assert page.read() == b"far\n"

    wait_for(lambda: consumer.get("job", "job", namespace)["status"].get("succeeded") == 1)
    assert edge.kubectl("logs", "job/job") == "done\n"
    assert len(edge.provider.list("pvc", edge.remote_namespace)) == 1
    wait_for(lambda: reaches(edge, "near", "far") and reaches(edge, "far", "near"))
    usage = consumer.kubectl("get", "--raw", f"/api/v1/nodes/{edge.name}/proxy/metrics/resource")
    assert "node_cpu_usage_seconds_total" in usage

    dial = ["busybox", "nc", "-w", "1", edge.provider.servers[0].ip, "6443"]
    assert edge.lab.run(*dial, host=consumer.node.name, check=False).returncode
