"""The lab's clusters behave as real ones, with no vk involved."""

import re
import socket
import sys

import pytest
from kubernetes import client, stream

from tests.lab import LabError, Peering, pod, wait_for
from tests.lab.manifests import resource

WEB = "echo served >/tmp/index.html; httpd -p 8080 -h /tmp"


def test_logs_and_exec_work_on_the_consumers_real_node(consumer, namespace):
    consumer.apply(pod("hello", "echo hello"), namespace=namespace)
    consumer.wait_ready("pod", "hello", namespace)
    assert wait_for(lambda: consumer.kubectl("-n", namespace, "logs", "hello")) == "hello\n"
    assert consumer.kubectl("-n", namespace, "exec", "-i", "hello", "--", "cat", input="a") == "a"

    core = client.CoreV1Api(consumer.client())
    execute = core.connect_get_namespaced_pod_exec
    assert (
        stream.stream(execute, "hello", namespace, command=["hostname"], stdout=True) == "hello\n"
    )


def test_pods_reach_services_by_name_and_both_apis(lab, namespace):
    clusters = (lab.consumer, lab.provider)
    apis = [f"{cluster.servers[0].ip} 6443" for cluster in clusters] + ["kubernetes.default 443"]
    lab.provider.create_namespace(namespace)
    spec = {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]}
    headless = spec | {"clusterIP": "None"}
    for cluster in clusters:
        cluster.apply(
            pod("server", WEB, metadata={"labels": {"app": "web"}}),
            resource("v1", "Service", "web", spec=spec),
            resource("v1", "Service", "headless", spec=headless),
            namespace=namespace,
        )
    script = "; ".join(f"nc -w 5 {api} -e true" for api in apis)
    script += "; timeout 5 wget -qO- http://web; timeout 5 wget -qO- http://headless:8080"
    for cluster in clusters:
        addresses = cluster.wait_ready("pod", "server", namespace)["status"]["podIPs"]
        assert any(each["ip"].startswith("10.42.0.") for each in addresses)
        command = ["-n", namespace, "exec", "server", "--", "sh", "-ec", script]
        assert wait_for(lambda: cluster.kubectl(*command)) == "served\n" * 2  # noqa: B023
    lab.provider.delete("pod", "server", namespace)


def test_the_consumers_node_reaches_the_workstation(lab):
    with socket.create_server((lab.workstation_ip, 0)) as listener:
        with lab.inside(lab.consumer.node.name):
            socket.create_connection(listener.getsockname(), timeout=30).close()
        peer, (address, _) = listener.accept()
        peer.close()
    assert address == lab.consumer.node.ip


def test_no_host_has_a_route_out(lab):
    hosts = lab.sandbox.shell("ls /run/netns").split()
    assert len(hosts) >= 2  # Each cluster has at least one.
    for host in hosts:
        for family in ("-4", "-6"):
            assert lab.run("ip", family, "route", "show", "default", host=host).stdout == ""


def test_a_peering_removes_what_it_made_and_never_a_real_node(lab, consumer, provider):
    real = consumer.get("node", consumer.node.name)["metadata"]["uid"]
    with pytest.raises(LabError, match="vk exited"), Peering(lab, name=consumer.node.name):
        pass
    assert consumer.get("node", consumer.node.name)["metadata"]["uid"] == real

    with Peering(lab) as peering:
        grants = {"labels": f"vk/peering={peering.name}"}
        assert consumer.list("clusterrolebinding", **grants)
    assert not consumer.find("node", peering.name)
    assert not consumer.list("clusterrolebinding", **grants)
    left = provider.find("namespace", peering.remote_namespace)
    assert not left or left["status"]["phase"] == "Terminating"


def test_tests_run_on_any_two_clusters_and_skip_what_needs_the_lab(lab, tmp_path):
    variables = {"CI": "", "VK_LAB": ""}
    for cluster in (lab.consumer, lab.provider):
        file = tmp_path / cluster.name
        file.write_text(cluster.kubectl("config", "view", "--minify", "--flatten"))
        variables[f"{cluster.name.upper()}_KUBECONFIG"] = str(file)
    chosen = (test_logs_and_exec_work_on_the_consumers_real_node, test_no_host_has_a_route_out)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    portable, needs_lab = (f"{__file__}::{test.__name__}" for test in chosen)

    output = lab.run(*command, portable, needs_lab, env=variables, timeout=300).stdout
    assert "1 passed, 1 skipped" in output
    assert "1 TESTS DID NOT RUN" in output

    in_ci = lab.run(*command, needs_lab, env=variables | {"CI": "true"}, check=False)
    assert in_ci.returncode == 1
    assert "CI allows no skips" in in_ci.stdout


@pytest.mark.soak
@pytest.mark.timeout(2400)  # It may have to be built first.
def test_metrics_server_measures_pods_in_both_clusters(new_lab):
    with new_lab() as lab:
        for cluster in (lab.consumer, lab.provider):
            cluster.apply(pod("busy", "while usleep 100000; do :; done &"))
            cluster.start_metrics_server()
        assert "busy" in wait_for(lambda: lab.consumer.kubectl("top", "pod", "busy"))
        assert "busy" in wait_for(lambda: lab.provider.kubectl("top", "pod", "busy"))


@pytest.mark.soak
@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({"kube": "1.31", "provider_kube": "1.30", "distro": "k3s"}, r"v1\.31\.\d+\+k3s1"),
        ({"kube": "1.30", "provider_kube": "1.32", "distro": "rke2"}, r"v1\.30\.\d+\+rke2r1"),
        ({"kube": "1.33", "provider_kube": "1.34", "distro": "kubernetes"}, r"v1\.33\.\d+"),
        ({"kube": "1.34", "ipv6": True, "distro": "k3s"}, r"v1\.34\.\d+\+k3s1"),
    ],
    ids=["1.31", "1.30", "1.33", "ipv6"],
)
def test_every_version_and_address_family_boots_and_runs_pods(new_lab, options, version):
    with new_lab(**options) as lab:
        assert re.fullmatch(version, lab.consumer.request("GET", "/version")["gitVersion"])
        provider = lab.provider.request("GET", "/version")["gitVersion"]
        assert provider.startswith(f"v{options.get('provider_kube', lab.provider.version)}.")
        test_logs_and_exec_work_on_the_consumers_real_node(lab.consumer, "default")
        test_pods_reach_services_by_name_and_both_apis(lab, "default")
