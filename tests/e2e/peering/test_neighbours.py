"""vk does its main job among the controllers of real clusters, and they carry on as before."""

import json
import ssl
import urllib.error
import urllib.request

import pytest

from tests.e2e.peering.neighbours import (
    CILIUM_TAINT,
    PLAN_LABEL,
    ROUTE_TAINT,
    ZONE_LABEL,
    Neighbours,
)
from tests.e2e.peering.support import Installed
from tests.e2e.workloads.support import uid
from tests.lab import wait_for
from tests.lab.manifests import resource

SCRAPED = ("metrics", "metrics/cadvisor", "metrics/probes")


@pytest.fixture(scope="module", params=["k3s", "rke2"])
def lab(new_lab, request):
    with new_lab(distro=request.param) as lab:
        yield lab


def scrape(lab, node, path, token):
    """The status that Prometheus gets, which dials a node's address from inside the cluster."""
    address = lab.consumer.get("node", node)["status"]["addresses"][0]["address"]
    trust = ssl.create_default_context(cafile=lab.consumer.server_ca.cert)
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
    headers = {"Authorization": f"Bearer {token}"}
    request = urllib.request.Request(f"https://{address}:10250/{path}", headers=headers)
    try:
        with lab.inside(lab.consumer.node.name):
            return urllib.request.build_opener(*handlers).open(request, timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.soak
@pytest.mark.timeout(1800)  # The image may have to be built first.
def test_pod_runs_and_the_neighbours_carry_on(lab, consumer):
    labels = f"--node-label={PLAN_LABEL}=disabled", f"--node-label={ZONE_LABEL}=provider"
    with Neighbours(consumer) as neighbours, Installed(lab, *labels, replicas=1) as edge:
        system = neighbours.system
        assert "is Ready" in edge.peer().stdout

        def taints():
            return {taint["key"] for taint in consumer.get("node", edge.name)["spec"]["taints"]}

        wait_for(lambda: taints() >= {ROUTE_TAINT, CILIUM_TAINT["key"]})
        edge.run_pod("hello", "echo hello")
        edge.check_streams("hello")

        before = set(map(uid, system.pods("canal")))
        neighbours.roll_out()
        canal = {pod["spec"]["nodeName"]: pod for pod in system.pods("canal")}
        assert canal.keys() == {consumer.node.name, edge.name}
        assert not before & set(map(uid, canal.values()))
        assert {pod["spec"]["nodeName"] for pod in system.pods("operator")} == {consumer.node.name}

        idle = canal[edge.name]["metadata"]["name"]
        columns = system.kubectl("get", "pod", idle, "--no-headers").split()
        assert columns[1:3] == ["0/1", "DaemonSetNotOffloaded"]
        assert "This pod runs nothing" in system.kubectl("describe", "pod", idle)
        assert "This pod runs nothing" in system.kubectl("logs", idle)
        assert "podIP" not in canal[edge.name]["status"]

        system.apply(resource("v1", "ServiceAccount", "prometheus"))
        may = "--verb=get", "--resource=nodes/metrics"
        consumer.kubectl("create", "clusterrole", "scrape", *may)
        who = "--clusterrole=scrape", "--serviceaccount=kube-system:prometheus"
        consumer.kubectl("create", "clusterrolebinding", "scrape", *who)
        tokens = consumer.token("prometheus", "kube-system"), consumer.token("default"), "none"
        for path in SCRAPED:
            wait_for(lambda path=path: scrape(lab, edge.name, path, tokens[0]) == 200)
            assert [scrape(lab, edge.name, path, token) for token in tokens[1:]] == [403, 401]

        (status,) = json.loads(lab.run("vk", "status", edge.name, "-o", "json").stdout)["peerings"]
        assert status["problems"] == []
        assert (status["pods"]["running"], status["pods"]["total"]) == (1, 1)
        lab.run("vk", "doctor", edge.name)
        assert taints() >= {ROUTE_TAINT, CILIUM_TAINT["key"]}
        assert neighbours.harm == set()

        edge.kubectl("delete", "pod", "hello")
        edge.unpeer()
        wait_for(lambda: not edge.traces())
        wait_for(lambda: system.get("canal", "daemonset")["status"]["desiredNumberScheduled"] == 1)
