"""A pod that names its node passes no scheduler, so the node checks its host ports."""

import secrets

import pytest

from tests.lab import Peering, wait_for


@pytest.fixture(scope="module")
def peering(lab):
    with Peering(lab, "--pod-security=privileged") as shared:
        yield shared


def test_pod_is_rejected_while_another_has_its_host_port(side):
    port = {"containerPort": 80, "hostPort": 20000 + secrets.randbelow(10000)}
    side.start("holder", container={"ports": [port]})
    node = side.ready("holder")["spec"]["nodeName"]

    side.start("rival", nodeName=node, container={"ports": [port]})
    side.start("udp", nodeName=node, container={"ports": [port | {"protocol": "UDP"}]})
    side.phase("rival", "Failed")
    status = side.get("rival")["status"]
    assert status["reason"] == "NodePorts"
    assert status["message"].startswith("Pod was rejected: ")
    side.event("rival", "NodePorts")
    side.ready("udp")

    side.delete("holder")
    side.gone("holder")
    side.start("heir", nodeName=node, container={"ports": [port]})
    wait_for(lambda: side.get("heir")["status"]["phase"] != "Pending")
    assert side.get("heir")["status"]["phase"] == "Running"
