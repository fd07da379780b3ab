"""With egress mode `disabled`, the API server dials nodes itself and no tunnel helps."""

import pytest

from tests.e2e.doctor.support import broken_at, healthy
from tests.e2e.liqo.stand_in import VirtualNode

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1, egress=False) as lab:
        yield lab


def test_node_with_no_ip_is_told_to_get_one(lab, peer):
    peering = peer()
    peering.run_pod("hello", "echo hello")
    remedy = broken_at(lab, peering.name, "kubelet", saying=f"lookup {peering.name}")["remedy"]
    assert "egress-selector-mode disabled" in remedy and "--node-ip" in remedy


def test_node_whose_ip_the_servers_reach_is_healthy(lab, peer):
    peering = peer("--node-ip", lab.workstation_ip)
    assert healthy(lab, peering.name)["kubelet"]["result"] == "ok"


def test_liqo_node_needs_no_hook(lab):
    with VirtualNode(lab) as node:
        assert "without one" in healthy(lab, node.name)["tunnel"]["detail"]
