"""What one tenant's objects, or one deleted object, cannot do to the others."""

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.network.scene import HTTP, by_hand, service
from tests.e2e.peering.support import names
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from vk.gateway.dns import MAX_RECORDS


def restarts(net):
    pods = [each for side in net.homes for each in net.gateways(side)]
    return [each["status"]["containerStatuses"][0]["restartCount"] for each in pods]


def is_warned(net, name, reason):
    wait_for(lambda: reason in " ".join(net.consumer.events(name, net.namespace)), reason)


class OddObjects:
    def test_what_cannot_be_carried_is_set_aside_alone_with_an_event(self, net):
        nameless, named, wide, crowd = map(unique, ("nameless", "named", "wide", "crowd"))
        (address,) = [each for each in net.near.addresses if "." in each]
        ports = [{"name": f"p{number}", "port": number} for number in range(1, 3001)]
        entries = [{"addresses": [f"10.42.200.{number}"]} for number in range(1, 201)]
        before = restarts(net)
        with net.temporary(
            *by_hand(nameless, address, entry={"targetRef": {"kind": "Pod"}}),
            *by_hand(named, "db.example.test", addressType="FQDN"),
            *by_hand(crowd, address, ports=ports, endpoints=entries),
            service(wide, None, *ports),
        ):
            is_warned(net, named, "EndpointNotCarried")
            is_warned(net, crowd, "TooManyEndpoints")
            is_warned(net, wide, "TooManyRecords")
            net.far.reaches(nameless, "near")
            wait_for(lambda: len(net.far.dig(f"{wide} SRV")) == MAX_RECORDS)
            net.near.reaches("far", "far")
        assert restarts(net) == before

    def test_a_namespaces_own_quota_is_no_fault_of_the_network(self, net):
        name = unique("stinted")
        hard = {"count/endpointslices.discovery.k8s.io": "0"}
        with net.temporary(resource("v1", "ResourceQuota", name, spec={"hard": hard})):
            wait_for(
                lambda: net.consumer.get("resourcequota", name, net.namespace)["status"]["used"]
            )
            with net.temporary(service(name, {"pod": "far"}, HTTP)):
                is_warned(net, name, "exceeded quota")
                statuses = [net.gateway_status("consumer", e) for e in net.gateways("consumer")]
                assert [each["writeError"] for each in statuses] == [None, None]


def place(net):
    return "service", f"vk-{net.name}-gateway", net.homes["provider"]


def resolves_again(net):
    wait_for(lambda: net.far.dig("+time=1 +tries=1 near A"))
    wait_for(lambda: doctor.healthy(net.lab, net.name))


def scale(net, replicas):
    old, patch = names(net.gateways("provider")), {"spec": {"replicas": replicas}}
    net.provider.patch("deployment", place(net)[1], patch, net.homes["provider"])
    for name in old if not replicas else ():
        net.provider.wait_gone("pod", name, net.homes["provider"])


class Nameserver:
    def test_the_gateways_service_comes_back_with_its_address(self, net):
        before = net.provider.get(*place(net))
        net.provider.delete(*place(net))
        after = wait_for(lambda: net.provider.get(*place(net)))
        assert after["spec"] == before["spec"]
        assert after["metadata"]["uid"] != before["metadata"]["uid"]
        resolves_again(net)

    @pytest.mark.soak
    def test_the_doctor_fails_while_the_nameserver_leads_nowhere(self, net):
        net.provider.patch(*place(net)[:2], {"spec": {"selector": {"a": "b"}}}, place(net)[2])
        try:
            doctor.broken_at(net.lab, net.name, "nameserver", saying="no ready gateway")
        finally:
            net.provider.patch(*place(net)[:2], {"spec": {"selector": {"a": None}}}, place(net)[2])
            resolves_again(net)


class SlowNameserver:
    @pytest.mark.parametrize("taken", [False, True], ids=["free", "taken"])
    def test_pods_get_their_nameserver_back_from_gateways_that_start_later(self, net, taken):
        address = net.far.sh("grep nameserver /etc/resolv.conf").split()[1]
        scale(net, 0)
        net.provider.delete(*place(net))
        if taken:
            net.provider.apply(service("taker", None, clusterIP=address), namespace=net.namespace)
        scale(net, 2)
        restored = wait_for(lambda: net.provider.get(*place(net)))
        if taken:
            assert restored["spec"]["clusterIP"] != address
            doctor.broken_at(net.lab, net.name, "nameserver", saying=address)
            net.provider.delete("service", "taker", net.namespace)
        resolves_again(net)
        net.settle()
