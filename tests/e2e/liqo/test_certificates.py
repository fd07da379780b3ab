"""The hook's certificates, over the shortest life that the CSR API grants."""

import re
import time

import pytest

from tests.e2e.liqo.stand_in import VirtualNode
from tests.e2e.liqo.support import Hook, assert_streams_work
from tests.lab import wait_for

LIFETIME = 600


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1) as lab:
        yield lab


@pytest.mark.soak
@pytest.mark.timeout(2 * LIFETIME)
def test_certificate_renews_and_opens_tunnels_after_the_first_has_expired(lab, consumer):
    with VirtualNode(lab) as node, Hook(lab, "--certificate-lifetime", LIFETIME) as hook:

        def expiry():
            return float(
                re.search(r"^vk_certificate_expiry\S+ (\S+)", hook.page("metrics"), re.M)[1]
            )

        pod, first = node.run_pod(), expiry()
        with consumer.start_kubectl("exec", "-i", pod, "--", "cat") as stream:
            wait_for(lambda: expiry() > first, timeout=LIFETIME, interval=2)
            assert stream.communicate(b"still here", 60)[0] == b"still here"
        wait_for(lambda: time.time() > first, timeout=LIFETIME, interval=2)
        consumer.servers[0].restart()
        assert_streams_work(consumer, pod)
