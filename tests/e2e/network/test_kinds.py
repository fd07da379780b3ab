"""The other kinds of consumer, in both placements, with other domains and with two families."""

from contextlib import nullcontext

import pytest

from tests.e2e.network import names, protocols, services
from tests.e2e.network.scene import Scene

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
DEFAULT = "cluster.local"
# The placement, the lab's options, and the domains of the consumer and of the provider.
KINDS = {
    "rke2-in-consumer-dual-stack": ("consumer", {"distro": "rke2", "ipv6": True}, DEFAULT, DEFAULT),
    "rke2-in-provider": ("provider", {"distro": "rke2"}, "home.example", DEFAULT),
    "kubernetes-in-consumer": ("consumer", {"distro": "kubernetes"}, DEFAULT, "cloud.example"),
    "kubernetes-in-provider": ("provider", {"distro": "kubernetes"}, DEFAULT, DEFAULT),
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
    run_on, options, *domains = kind
    with new_lab(**options) as lab:
        for cluster, domain in zip((lab.consumer, lab.provider), domains, strict=True):
            if domain != DEFAULT:
                set_domain(cluster.node, domain)
        with lab.firewall(lab.consumer, lab.provider) if run_on == "provider" else nullcontext():
            yield lab


@pytest.fixture(scope="module")
def new_scene(lab, kind):
    run_on, options, domain, _ = kind
    # With no tunnel and no way into the provider, there are no logs. The network needs neither.
    flags = ["--allow-partial"] * (run_on == "provider" and options["distro"] == "kubernetes")
    return lambda: Scene(lab, *flags, run_on=run_on, domain=domain)


class TestWhatWorks(services.Reach, names.Names, protocols.Protocols):
    pass
