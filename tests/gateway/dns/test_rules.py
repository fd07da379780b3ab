from dataclasses import replace

import dns.flags
import dns.message
import dns.name
import dns.reversename
import pytest
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from tests.gateway.dns.support import PLAIN, STATEFUL, ZONE, data, lines
from vk.gateway.dns import MAX_RECORDS, Member, Port, Service, messages
from vk.gateway.dns.answer import MAX_DATAGRAM_RECORDS
from vk.gateway.dns.rules import Unanswered, look_up

SHOP = "shop.svc.cluster.local."
OWN = f"web-2.peers.{SHOP}"


def ask(name, kind="A", zone=ZONE, client=PLAIN):
    return look_up(zone, client, dns.name.from_text(name), RdataType[kind])


def reverse(address):
    return dns.reversename.from_address(address).to_text()


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        (f"db.{SHOP}", "A", ["10.43.0.5"]),
        (f"dual.{SHOP}", "A", ["10.43.0.6"]),
        (f"dual.{SHOP}", "AAAA", ["fd43::6"]),
        (f"dual.{SHOP}", "ANY", ["10.43.0.6", "fd43::6"]),
        ("kubernetes.default.svc.cluster.local", "A", ["10.43.0.7"]),
        (f"_sql._tcp.db.{SHOP}", "SRV", [f"0 100 5432 db.{SHOP}"]),
        (f"_stats._udp.db.{SHOP}", "SRV", [f"0 100 9125 db.{SHOP}"]),
        (f"db.{SHOP}", "SRV", [f"0 50 5432 db.{SHOP}", f"0 50 9125 db.{SHOP}"]),
        (f"peers.{SHOP}", "A", ["10.42.0.10", "10.42.0.8", "10.43.0.9"]),
        (f"web-1.peers.{SHOP}", "A", ["10.43.0.9"]),
        (f"web-1.peers.{SHOP}", "SRV", [f"0 100 2380 web-1.peers.{SHOP}"]),
        (f"10-42-0-10.peers.{SHOP}", "A", ["10.42.0.10"]),
        (f"fd42--a.peers.{SHOP}", "AAAA", ["fd42::a"]),
        (f"alias.{SHOP}", "CNAME", [f"db.{SHOP}"]),
        (reverse("10.43.0.5"), "PTR", [f"db.{SHOP}"]),
        (reverse("fd43::6").upper(), "PTR", [f"dual.{SHOP}"]),
        (reverse("10.42.0.8"), "PTR", [f"web-0.peers.{SHOP}"]),
        (reverse("10.42.0.10"), "PTR", [f"10-42-0-10.peers.{SHOP}"]),
        ("10-42-0-21.shop.pod.cluster.local", "A", ["10.42.0.21"]),
        ("fd42--14.shop.pod.cluster.local", "AAAA", ["fd42::14"]),
        ("dns-version.cluster.local", "TXT", ['"1.1.0"']),
    ],
)
def test_a_name_has_the_records_that_kubernetes_specifies(name, kind, expected):
    answer = ask(name, kind)
    assert (answer.rcode, data(answer.records), answer.alias) == (Rcode.NOERROR, expected, None)
    assert all(each.ttl == 5 for each in answer.records)


@pytest.mark.parametrize("name", [f"_peer._tcp.peers.{SHOP}", f"peers.{SHOP}"])
def test_srv_records_name_each_member_and_come_with_its_addresses(name):
    answer = ask(name, "SRV")
    hosts = ["10-42-0-10", "fd42--a", "web-0", "web-1"]
    assert data(answer.records) == [f"0 25 2380 {host}.peers.{SHOP}" for host in hosts]
    assert f"web-1.peers.{SHOP} A 10.43.0.9" in lines(answer.additional)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (f"db.{SHOP}", "AAAA"),
        (f"db.{SHOP}", "MX"),
        (f"_sql._tcp.db.{SHOP}", "A"),
        (f"_tcp.db.{SHOP}", "SRV"),
        (SHOP, "A"),
        ("default.svc.cluster.local", "A"),
        ("svc.cluster.local", "A"),
        ("shop.pod.cluster.local", "A"),
        ("pod.cluster.local", "A"),
        ("cluster.local", "A"),
    ],
)
def test_a_name_without_that_kind_of_record_still_exists(name, kind):
    answer = ask(name, kind)
    assert (answer.rcode, answer.records) == (Rcode.NOERROR, ())
    assert lines(answer.authority)[0].startswith("cluster.local. SOA ")


@pytest.mark.parametrize(
    "name",
    [
        f"redis.{SHOP}",
        "db.other.svc.cluster.local",
        "other.svc.cluster.local",
        "db.shop.cluster.local",
        f"www.example.test.{SHOP}",
        f"empty.{SHOP}",
        f"web-9.peers.{SHOP}",
        f"web-0.db.{SHOP}",
        f"x.web-0.peers.{SHOP}",
        f"x.alias.{SHOP}",
        f"_sql._udp.db.{SHOP}",
        f"_sctp.db.{SHOP}",
        f"_._tcp.dual.{SHOP}",
        f"*.{SHOP}",
        r"db\.shop.svc.cluster.local",
        rf"\255\000.{SHOP}",
        "10-42-0-99.shop.pod.cluster.local",
        "10-42-0-21.other.pod.cluster.local",
        "other.pod.cluster.local",
    ],
)
def test_any_other_name_under_the_domain_does_not_exist(name):
    answer = ask(name)
    assert (answer.rcode, answer.records) == (Rcode.NXDOMAIN, ())
    assert answer.authority[0][0].minimum == 5


def test_letter_case_does_not_matter_and_is_kept():
    assert lines(ask("Db.SHOP.svc.Cluster.LOCAL").records) == [
        "Db.SHOP.svc.Cluster.LOCAL. A 10.43.0.5"
    ]


@pytest.mark.parametrize(
    "name",
    [
        ".",
        "local",
        "example.test",
        "notcluster.local",
        "db.shop.svc.provider.vk",
        "api-abc",
        reverse("10.43.9.9"),
        "43.10.in-addr.arpa",
        "3.4.d.f.ip6.arpa",
        r"\255.0.43.10.in-addr.arpa",
    ],
)
def test_other_names_are_left_to_the_providers_dns(name):
    assert ask(name) is Unanswered.OUTSIDE_ZONE


def test_any_cluster_domain_will_do():
    zone = replace(ZONE, domain="K8s.Corp.example.")
    assert data(ask("db.shop.svc.k8s.corp.example", zone=zone).records) == ["10.43.0.5"]
    assert ask(f"db.{SHOP}", zone=zone) is Unanswered.OUTSIDE_ZONE


def test_nothing_is_answered_or_forwarded_until_the_domain_is_known():
    assert ask("example.test", zone=replace(ZONE, domain="")) is Unanswered.NOT_YET


@pytest.mark.parametrize("below", ["", "web-0.", "_peer._tcp."])
def test_a_service_that_awaits_its_address_is_never_said_not_to_exist(below):
    assert ask(f"{below}new.{SHOP}") is Unanswered.NOT_YET


def test_members_that_have_their_address_do_not_wait_for_the_others():
    service = Service(members=(Member("a", ("10.43.0.2",), ()), Member("b", (), ())), pending=True)
    zone = replace(ZONE, services={("shop", "peers"): service})
    assert data(ask(f"a.peers.{SHOP}", zone=zone).records) == ["10.43.0.2"]
    assert ask(f"b.peers.{SHOP}", zone=zone) is Unanswered.NOT_YET


def test_with_routes_every_pods_address_has_a_name():
    zone = replace(ZONE, routed=True)
    assert data(ask("10-1-2-3.other.pod.cluster.local", zone=zone).records) == ["10.1.2.3"]
    for label in ("10-1-2", "10-1-2-300", "fe80--1%eth0"):
        assert ask(f"{label}.other.pod.cluster.local", zone=zone).rcode == Rcode.NXDOMAIN


@pytest.mark.parametrize("name", [f"web-2.{SHOP}", "web-2.", "WEB-2."])
def test_a_pods_own_hostname_leads_to_its_full_name_if_its_hosts_file_lacks_that(name):
    answer = ask(name, client=STATEFUL)
    assert (lines(answer.records), str(answer.alias)) == ([f"{name} CNAME {OWN}"], OWN)


def test_a_pod_finds_a_service_that_has_its_own_hostname():
    zone = replace(ZONE, services={("shop", "web-2"): Service(("10.43.0.22",))})
    client = replace(STATEFUL, asks_for_hostname=False)
    assert data(ask(f"web-2.{SHOP}", zone=zone, client=client).records) == ["10.43.0.22"]


@pytest.mark.parametrize(
    "services",
    [
        ZONE.services,
        {},
        {("shop", "peers"): Service(pending=True)},
        {("shop", "peers"): Service(members=(Member("web-2", ("10.42.0.99",), ()),))},
    ],
    ids=["not ready", "no Service", "pending", "its predecessor's address"],
)
def test_a_pods_full_name_is_always_its_own_address(services):
    zone = replace(ZONE, services=services)
    assert data(ask(OWN, zone=zone, client=STATEFUL).records) == ["10.42.0.21"]
    assert data(ask(reverse("10.42.0.21"), "PTR", zone, STATEFUL).records) == [OWN]


@pytest.mark.parametrize("name", [f"web-2.{SHOP}", OWN, f"api-abc.{SHOP}"])
def test_other_pods_and_pods_without_a_subdomain_see_no_such_name(name):
    assert ask(name, client=PLAIN).rcode == Rcode.NXDOMAIN


WIDE = tuple(Port(f"p{number}", "TCP", number) for number in range(1, 3001))
MANY = tuple(Member("", (f"10.1.{n // 250}.{n % 250}",), WIDE[:2]) for n in range(3000))
SHARING = tuple(Member(f"m{number}", ("10.2.0.1",), ()) for number in range(3000))
LARGE = replace(
    ZONE,
    services={
        ("shop", "wide"): Service(("10.43.0.5",), WIDE),
        ("shop", "many"): Service(members=MANY),
        ("shop", "sharing"): Service(members=SHARING),
    },
)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (f"wide.{SHOP}", "SRV"),
        (f"many.{SHOP}", "SRV"),
        (f"many.{SHOP}", "A"),
        (reverse("10.2.0.1"), "PTR"),
    ],
)
def test_an_answer_is_cut_before_it_is_made_and_a_datagram_says_so(name, kind):
    assert len(data(ask(name, kind, LARGE).records)) == MAX_RECORDS
    query = messages.parse(dns.message.make_query(name, kind, payload=4096).to_wire())
    short = look_up(LARGE, PLAIN, query.question.name, query.question.kind, MAX_DATAGRAM_RECORDS)
    response = dns.message.from_wire(messages.render(query, short, datagram=True))
    assert response.flags & dns.flags.TC and response.answer


def test_each_port_of_a_wide_service_can_be_asked_for_by_its_name():
    assert data(ask(f"_p3000._tcp.wide.{SHOP}", "SRV", LARGE).records) == [
        f"0 100 3000 wide.{SHOP}"
    ]
