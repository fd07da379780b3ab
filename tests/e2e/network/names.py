"""What names mean in an offloaded pod."""

import re

import pytest

from tests.e2e.network.scene import Shell, service
from tests.lab import pod, unique, wait_for
from tests.lab.manifests import resource


class Names:
    @pytest.mark.parametrize("parts", [1, 2, 3, 4], ids=["short", "namespace", "svc", "full"])
    def test_a_name_leads_to_the_consumers_service_and_not_its_namesake(self, net, parts):
        name = ".".join(["near", net.namespace, "svc", net.domain][:parts])
        assert net.far.get(name) == {"near": 1}

    @pytest.mark.parametrize("transport", ["+notcp", "+tcp"])
    def test_each_kind_of_record_is_served(self, net, transport):
        def dig(question):
            return net.far.dig(f"{transport} {question}")

        addresses = net.provider.get("service", "near", net.remote_namespace)["spec"]["clusterIPs"]
        assert dig("near A") == [each for each in addresses if "." in each]
        assert dig("near AAAA") == [each for each in addresses if ":" in each]
        assert dig(f"-x {addresses[0]}") == [f"near.{net.suffix}."]
        assert dig("_datagrams._udp.near SRV") == [f"0 100 7000 near.{net.suffix}."]
        members = [f"0 50 8000 {name}.peers.{net.suffix}." for name in ("far", "near")]
        assert dig("_http._tcp.peers SRV") == members

    def test_answers_agree_with_the_consumers_coredns(self, net):
        questions = [
            *(f"{name}.{net.suffix} SRV" for name in ("near", "_http._tcp.web", "_no._tcp.web")),
            *(f"{name}.{net.suffix} TXT" for name in ("near", "peers")),
            f"missing.{net.suffix} A",
            *(f"{name}.{net.domain} A" for name in ("missing.svc", "svc", "a.missing.svc", "x")),
            f"nobody.peers.{net.suffix} A",
            f"{net.suffix} A",
            f"dns-version.{net.domain} TXT",
        ]

        def answers(shell):
            output = shell.sh(f"dig +noall +comments +answer +nottlid {' '.join(questions)}")
            # With two families, CoreDNS halves each weight.
            output = re.sub(r"(SRV\s0) \d+", r"\1", output)
            return [
                (re.search(r"status: (\w+)", each)[1], sorted(re.findall(r"\sIN\s.*", each)))
                for each in output.split("Got answer:")[1:]
            ]

        here, there = (dict(zip(questions, answers(s), strict=True)) for s in (net.near, net.far))
        assert there == here

    def test_an_external_name_is_a_cname(self, net):
        name, target = unique("alias"), f"exposed.{net.other}.svc.{net.domain}"
        spec = {"type": "ExternalName", "externalName": target}
        with net.temporary(resource("v1", "Service", name, spec=spec)):
            net.far.reaches(name, "other")
            assert net.far.dig(f"{name} CNAME") == [f"{target}."]

    def test_a_name_comes_and_goes_with_its_service(self, net):
        name = unique("brief")
        with net.temporary(service(name, {"pod": "near"})):
            net.far.reaches(name, "near")
        wait_for(lambda: net.far.rcode(f"{name}.{net.suffix}") == "NXDOMAIN")

    def test_the_providers_services_answer_only_to_their_own_spelling(self, net):
        assert net.far.rcode(f"theirs.{net.suffix}") == "NXDOMAIN"
        assert net.far.get("theirs").keys() == {"gaierror"}
        for name in ("theirs", "near"):
            assert net.far.get(f"{name}.{net.namespace}.svc.provider.vk") == {"tenant": 1}

    def test_a_pod_knows_its_own_name(self, net):
        assert net.near.sh("hostname -f") == f"near.peers.{net.suffix}"
        assert net.far.sh("hostname; hostname -f") == f"far\nfar.peers.{net.suffix}"
        assert net.far.sh("getent hosts $(hostname -f)").split()[0] in net.far.addresses
        assert net.far_2.sh("hostname -f") == "far-2"


class Resolvers:
    def test_a_pods_own_dns_settings_are_honoured(self, net):
        extra = {"searches": ["corp.example"], "options": [{"name": "ndots", "value": "2"}]}
        specs = {
            unique("extra"): {"dnsConfig": extra},
            unique("none"): {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.53"]}},
            unique("default"): {"dnsPolicy": "Default"},
        }
        with net.temporary(*(pod(name, **spec, **net.offloaded) for name, spec in specs.items())):
            for name in specs:
                net.ready(name)
            shells = [Shell(net.provider, net.remote_namespace, name) for name in specs]
            added, own, nodes = (each.sh("cat /etc/resolv.conf").splitlines() for each in shells)
            assert f"search {net.suffix} svc.{net.domain} {net.domain} corp.example" in added
            assert "options ndots:2" in added
            assert shells[0].sh("wget -qO- near") == "near"
            assert own == ["nameserver 127.0.0.53"]
            assert not any(net.domain in line for line in nodes)

    def test_a_pods_first_lookup_and_connection_succeed(self, net):
        name = unique("eager")
        with net.temporary(pod(name, "wget -qO- near", idle=False, **net.offloaded)):
            net.consumer.wait_phase(name, "Succeeded", net.namespace)
            assert net.provider.kubectl("-n", net.remote_namespace, "logs", name) == "near"
