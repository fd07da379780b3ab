"""An upgrade with two nodes in each cluster, in which the gateway's DNS moves to port 53."""

import json

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import PEER_SECONDS, Installed
from tests.e2e.upgrade.support import as_released, dns_ports, upgrade_by_vk_peer
from tests.e2e.volumes.support import Disks, using
from tests.lab import firewalls, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]
ASK = "nslookup -type=a -retry=1 kubernetes.default.svc.cluster.local >/dev/null"
ASKING = f"while sleep 0.1; do {ASK} && echo answered || echo lost; done >>/answers &\ntrue"


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(nodes=2) as lab:
        yield lab


def answers(disks):
    """What has become of the pod's queries since it was last asked, once there are some more."""
    heard = []

    def enough():
        heard.extend(disks.remote.shell("asker", "cat /answers; : >/answers").split())
        return len(heard) >= 30

    wait_for(enough)
    return heard


def test_a_running_pod_loses_no_query_and_keeps_its_claims_pods_beside_it(lab, release):
    with Installed(lab, "--network", "--volumes", **LIGHT) as edge:
        with as_released(edge, release):
            edge.peer()
        place = "--kube-context=provider", f"--namespace={edge.homes['provider']}"
        status = json.loads(lab.run("helm", *place, "status", edge.name, "--output=json").stdout)
        disks = Disks(edge)
        disks.ask("asker", ASKING)
        disks.ready("asker")
        wait_for(lambda: "lost" not in answers(disks))

        upgrade_by_vk_peer(edge)

        wait_for(lambda: dns_ports(edge) == {53})
        with firewalls.eks(lab.provider):
            heard = answers(disks) + answers(disks)
        print(f"{len(heard)} queries, of which {heard.count('lost')} were lost")
        assert "lost" not in heard

        names = [f"sharer-{number}" for number in range(3)]
        for name in names:
            disks.start(name, **using("asker"))
        assert len({disks.remote.ready(n)["spec"]["nodeName"] for n in ("asker", *names)}) == 1

        back = "rollback", edge.name, str(status["version"]), "--wait"
        lab.run("helm", *place, *back, timeout=PEER_SECONDS)
        assert dns_ports(edge) == {5353}
        assert "lost" not in answers(disks)
