"""The names that a copy without --network is kept from asking the provider's DNS for."""

import pytest

from vk.copies.marks import Held
from vk.kube.domain import domains_in
from vk.reflect import hosts

DOMAINS = ["cluster.local"]


def test_every_spelling_that_the_search_path_completes_is_covered():
    full = ["db.shop", "db.shop.svc", "db.shop.svc.cluster.local"]
    assert hosts.dns_names(("shop", "db", ""), DOMAINS) == full
    assert hosts.dns_names(("shop", "db", "db-0"), DOMAINS) == [f"db-0.{each}" for each in full]
    assert hosts.dns_names(("shop", "db", ""), DOMAINS, in_own_namespace=True) == ["db", *full]


def test_a_name_that_the_api_would_refuse_is_left_out():
    names = hosts.dns_names(("n" * 63, "s" * 63, "m" * 63), ["d" * 63])
    assert [len(each) for each in names] == [191, 195]


def test_a_pods_own_aliases_come_first_and_keep_their_names():
    own = [{"ip": "192.0.2.1", "hostnames": ["db.shop"]}]
    assert hosts.host_aliases(["db.shop", "web.shop"], own, ipv6=True) == [
        *own,
        {"ip": "255.255.255.255", "hostnames": ["web.shop"]},
        {"ip": "ff01::ffff", "hostnames": ["web.shop"]},
    ]


def test_no_line_of_the_hosts_file_is_too_long_for_musl():
    names = [f"{'a' * (n % 240)}.n{n}" for n in range(1000)]
    aliases = hosts.host_aliases(names, [], ipv6=False)
    assert [name for each in aliases for name in each["hostnames"]] == names
    assert max(len("\t".join([each["ip"], *each["hostnames"]])) for each in aliases) < 511


def test_one_namespace_with_too_many_services_holds_only_its_own_pods():
    names = {"shop": ["db.shop"], "flood": ["a" * 200] * 3000}
    assert hosts.choose(names, "shop") == (["db.shop"], ["flood"])
    with pytest.raises(Held, match="--network"):
        hosts.choose(names, "flood")


def test_a_large_indexed_job_neither_holds_its_pods_nor_displaces_other_members():
    workers = [f"training-run-{n}" for n in reversed(range(10_000))]
    found = hosts.first_members({("ml", "workers"): workers, ("ml", "db"): ["db-0", "db-1"]})
    assert {name for *_, name in found} == {"db-0", "db-1", *workers[-hosts.MAX_MEMBERS_EACH :]}
    names = [name for host in found for name in hosts.dns_names(host, DOMAINS)]
    assert hosts.choose({"ml": names}, "ml") == (names, [])


def test_a_namespace_with_very_many_members_leaves_the_others_theirs():
    flood = {("flood", f"s{n}"): ["a", "b"] for n in range(2000)}
    found = hosts.first_members(flood | {("shop", "db"): ["db-0", "db-1", "db-2"]})
    assert len(found) == hosts.MAX_MEMBERS
    assert [name for namespace, _, name in found if namespace == "shop"] == ["db-0", "db-1", "db-2"]


@pytest.mark.parametrize(
    ("spec", "asks"),
    [
        ({}, True),
        ({"dnsPolicy": "ClusterFirstWithHostNet", "hostNetwork": True}, True),
        ({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["10.43.0.10"]}}, True),
        ({"dnsPolicy": "Default", "dnsConfig": {"nameservers": ["10.43.0.10"]}}, True),
        ({"dnsPolicy": "Default"}, False),
        ({"dnsPolicy": "ClusterFirst", "hostNetwork": True}, False),
    ],
)
def test_only_a_pod_that_could_ask_the_providers_dns_gets_aliases(spec, asks):
    assert hosts.may_ask_cluster_dns(spec) is asks


def test_the_cluster_domain_is_read_from_the_api_servers_names():
    names = ["kubernetes.default.svc", "Kubernetes.default.svc.Corp.internal", "api.example.com"]
    assert domains_in(names) == {"corp.internal"}
