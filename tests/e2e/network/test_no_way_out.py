"""A consumer behind kube-hetzner's firewall, whose API server is limited as private GKE's is."""

import pytest

from tests.e2e.network import faults, services
from tests.e2e.network.scene import Scene
from tests.lab import firewalls

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with (
        new_lab() as lab,
        firewalls.kube_hetzner(lab.consumer, lab.provider),
        firewalls.private_gke(lab.consumer),
    ):
        yield lab


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab, dial_from="provider")


class TestTheProviderDials(services.Reach, faults.Health):
    pass
