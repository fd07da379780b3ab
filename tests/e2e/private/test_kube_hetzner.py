"""A consumer behind kube-hetzner's default firewall."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.lab import wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1) as lab:
        yield lab


def test_the_doctor_names_the_firewall_if_the_consumer_dials_and_6443_is_blocked(lab):
    with Installed(lab, "--dial-from=consumer", **LIGHT) as edge:
        edge.peer()
        with lab.cut(lab.consumer, lab.provider, port=6443):
            doctor = "vk", "doctor", edge.name
            wait_for(lambda: "kube-hetzner" in lab.run(*doctor, check=False).stdout)
