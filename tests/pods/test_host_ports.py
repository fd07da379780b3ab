import pytest

from tests.pods.support import NOW, pod
from vk.copies.marks import Held
from vk.pods import status
from vk.pods.host_ports import conflict, host_ports


def ports(**fields):
    return host_ports(pod(container={"ports": [{"containerPort": 80, "hostPort": 80} | fields]}))


@pytest.mark.parametrize(
    ("one", "other", "conflicts"),
    [
        ({}, {}, True),
        ({}, {"protocol": "TCP", "hostIP": "0.0.0.0"}, True),
        ({}, {"hostIP": "192.0.2.1"}, True),
        ({"hostIP": "192.0.2.1"}, {"hostIP": "192.0.2.1"}, True),
        ({"hostIP": "192.0.2.1"}, {"hostIP": "192.0.2.2"}, False),
        ({}, {"protocol": "UDP"}, False),
        ({}, {"hostPort": 81}, False),
        ({"hostPort": 0}, {"hostPort": 0}, False),
    ],
)
def test_ports_conflict_by_number_protocol_and_address(one, other, conflicts):
    assert bool(conflict(ports(**one), ports(**other))) == conflicts
    assert bool(conflict(ports(**other), ports(**one))) == conflicts


def test_a_sidecar_holds_its_port_and_an_init_container_does_not():
    init = {"name": "init", "ports": [{"hostPort": 1}]}
    sidecar = {"name": "sidecar", "restartPolicy": "Always", "ports": [{"hostPort": 2}]}
    assert list(map(str, host_ports(pod(initContainers=[init, sidecar])))) == ["2/TCP"]


def test_a_rejected_pod_no_longer_shows_why_it_was_held():
    held = pod(status=status.held(pod(), Held("MissingConfig", "no"), NOW))
    rejected = status.rejected(held, "NodePorts", "Pod was rejected.")
    assert (rejected["phase"], rejected["reason"]) == ("Failed", "NodePorts")
    assert "containerStatuses" not in rejected
