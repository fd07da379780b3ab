"""The other kinds of consumer, with either side dialling, other domains and two families."""

from contextlib import nullcontext

import pytest

from tests.e2e.network import names, protocols, services
from tests.e2e.network.scene import Scene

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
DEFAULT = "cluster.local"
# The side that dials, the lab's options, and the domains of the consumer and of the provider.
KINDS = {
    "rke2-from-consumer-dual-stack": (
        "consumer",
        {"distro": "rke2", "ipv6": True},
        DEFAULT,
        DEFAULT,
    ),
    "rke2-from-provider": ("provider", {"distro": "rke2"}, "home.example", DEFAULT),
    "kubernetes-from-consumer": ("consumer", {"distro": "kubernetes"}, DEFAULT, "cloud.example"),
    "kubernetes-from-provider": ("provider", {"distro": "kubernetes"}, DEFAULT, DEFAULT),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return KINDS[request.param]


def set_domain(node, domain):
    for file in (node.folder / "kubelet.json", node.folder / "Corefile"):
        file.write_text(file.read_text().replace(DEFAULT, domain))
    node.restart()


@pytest.fixture(scope="module")
def lab(new_lab, kind):
    dial_from, options, *domains = kind
    with new_lab(**options) as lab:
        for cluster, domain in zip((lab.consumer, lab.provider), domains, strict=True):
            if domain != DEFAULT:
                for node in cluster.nodes:
                    set_domain(node, domain)
        with lab.firewall(lab.consumer, lab.provider) if dial_from == "provider" else nullcontext():
            yield lab


@pytest.fixture(scope="module")
def new_scene(lab, kind):
    dial_from, _, domain, _ = kind
    return lambda: Scene(lab, dial_from=dial_from, domain=domain)


class TestWhatWorks(services.Reach, names.Names, protocols.Protocols):
    pass
