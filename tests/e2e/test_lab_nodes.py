"""The lab with two nodes in each cluster, NetworkPolicies and pod ranges apart. No vk runs."""

import pytest

from tests.lab import holds, pod, wait_for
from tests.lab.manifests import resource

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]  # The enforcer may have to be built.

# Answers with the client's address.
WEB = """mkdir -p /tmp/cgi-bin; cd /tmp/cgi-bin
printf '#!/bin/sh\\necho; echo $REMOTE_ADDR' >who; chmod +x who; httpd -p 0.0.0.0:8080 -h /tmp"""


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(nodes=2, policies=True, ranges="apart") as lab:
        spec = {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]}
        for cluster in (lab.consumer, lab.provider):
            first, second = (node.name for node in cluster.nodes)
            cluster.apply(
                pod("web", WEB, metadata={"labels": {"app": "web"}}, nodeName=second),
                pod("far", metadata={"labels": {"app": "far"}}, nodeName=first),
                pod("near", nodeName=second),
                resource("v1", "Service", "web", spec=spec),
            )
        yield lab


@pytest.fixture(params=["consumer", "provider"])
def cluster(request, lab):
    cluster = getattr(lab, request.param)
    for client in ("far", "near"):
        wait_for(lambda client=client: seen_as(cluster, client), f"{client} to reach the server")
    return cluster


def ip(cluster, name):
    return cluster.wait_ready("pod", name)["status"]["podIP"]


def seen_as(cluster, client, server="web"):
    """The address from which the server saw the client's request come, or "" if it saw none."""
    get = ["timeout", "3", "wget", "-qO-", f"http://{server}/cgi-bin/who"]
    return cluster.try_kubectl("exec", client, "--", *get).stdout.strip()


def test_a_pod_keeps_its_address_on_the_way_to_another_node(cluster):
    assert seen_as(cluster, "far") == ip(cluster, "far")
    for node in cluster.nodes:
        assert cluster.get("node", node.name)["spec"]["podCIDR"] == node.pod_ranges[4]


def test_a_policy_admits_only_the_pods_that_it_names(cluster):
    rule = {"from": [{"podSelector": {"matchLabels": {"app": "far"}}}]}
    spec = {"podSelector": {"matchLabels": {"app": "web"}}, "ingress": [rule]}
    cluster.apply(resource("networking.k8s.io/v1", "NetworkPolicy", "only-far", spec=spec))
    try:
        wait_for(lambda: not seen_as(cluster, "near"), "the policy to be enforced")
        assert seen_as(cluster, "far")
    finally:
        cluster.delete("networkpolicy", "only-far")
    wait_for(lambda: seen_as(cluster, "near"), "the policy to be lifted")


def test_ranges_apart_differ_and_have_no_route_between_them(consumer, provider):
    assert ip(consumer, "web").startswith("10.42.1.")
    assert ip(provider, "web").startswith("10.44.1.")
    ip(consumer, "far")
    assert not seen_as(consumer, "far", f"{ip(provider, 'web')}:8080")


def test_a_node_that_is_powered_off_is_silent_and_comes_back(lab, provider):
    wait_for(lambda: seen_as(provider, "far"))
    with provider.nodes[1].powered_off():
        ping = ["busybox", "ping", "-c1", "-W1", provider.nodes[1].ip]
        holds(lambda: lab.run(*ping, check=False).returncode, 1)
    wait_for(lambda: seen_as(provider, "far"))
