"""The doctor on a peering that `vk peer` installed, whose pod is the one in trouble."""

from contextlib import contextmanager

import pytest

from tests.e2e.doctor.support import broken_at, healthy
from tests.lab import image, wait_for


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1) as lab:
        yield lab


@contextmanager
def broken_service_routing(lab):
    """A rule of the host's own, ahead of kube-proxy's, drops what pods send to the Service."""
    nft = f"ip netns exec {lab.consumer.node.name} nft"
    chain = "type filter hook prerouting priority raw; ip daddr 10.43.0.1 drop;"
    lab.sandbox.shell(f"{nft} -f -", f"table ip host {{ chain early {{ {chain} }}; }}")
    try:
        yield
    finally:
        lab.sandbox.shell(f"{nft} delete table ip host")


@pytest.mark.soak
def test_pod_that_cannot_reach_the_kubernetes_service_is_named(lab, consumer, tmp_path):
    (values := tmp_path / "values.yaml").write_text("{replicas: 1, lingerSeconds: 0}")
    flags = "--remote-context", "provider", "--image", image.load(lab), "--values", values
    lab.run("vk", "peer", "edge", *flags, timeout=300)
    assert healthy(lab, "edge")["kubelet"]["result"] == "ok"

    with broken_service_routing(lab):
        consumer.kubectl("delete", "pods", "--namespace=vk-edge", "--selector=vk/peering=edge")
        saying = "cannot reach the `kubernetes` Service at 10.43.0.1:443"
        remedy = broken_at(lab, "edge", "process", saying=saying)["remedy"]
        assert f"kube-proxy on the node {consumer.node.name}" in remedy
    wait_for(lambda: healthy(lab, "edge"))
