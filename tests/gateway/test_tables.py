"""Both gateways' tables, from generated Services, slices, pods and policies."""

import dataclasses
from types import SimpleNamespace

import dns.exception
import dns.message
import dns.name
import msgspec
from dns.rdatatype import RdataType
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.gateway import support
from tests.gateway.support import (
    GATEWAY,
    NODE,
    Consumer,
    endpoint_slice,
    listed,
    meta,
    moved,
    pod,
    policy,
    service,
)
from vk.gateway import endpoints, shares, slices, zone
from vk.gateway.directory import Directory, Target, pack, unpack_directory
from vk.gateway.dns import Client, Zone, messages
from vk.gateway.dns.answer import Answer
from vk.gateway.dns.rules import look_up
from vk.gateway.plan import plan
from vk.gateway.ports import PortTable
from vk.kube.cache import key_of
from vk.peering.names import Peering

SEEDED = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
PEERING = Peering("edge", "c1", {"shop": "shop-edge", "calm": "calm-edge"})
CONSUMER, PROVIDER = (
    dataclasses.replace(support.settings(side), peering=PEERING)
    for side in ("consumer", "provider")
)

# The generated objects are in `shop`. `calm` is offloaded too, and `vault` isolates its pod.
HEADLESS = service("peers", clusterIP="None")
NEAR = endpoint_slice(listed("near", "10.42.0.20"))
CALM = {
    "services": [moved(service(clusterIPs=["10.43.0.20"]), "calm"), moved(HEADLESS, "calm")],
    "slices": [moved(NEAR, "calm")],
    "pods": [moved(pod("near", "10.42.0.20"), "calm"), moved(pod("far"), "calm")],
    "policies": [],
}
PUBLISHED = [{"ports": [{"protocol": "TCP", "containerPort": 80, "hostPort": 80}]}]
FRONT = service(
    clusterIPs=["10.43.0.66"], ports=[{"protocol": "TCP", "port": 80, "nodePort": 8080}]
)
VAULT = {
    "services": [moved(FRONT, "vault")],
    "slices": [],
    "pods": [moved(pod("guarded", "10.42.0.66", containers=PUBLISHED), "vault")],
    "policies": [moved(policy("Ingress"), "vault")],
}
OPEN = {"10.42.0.7", "10.42.0.20", "fd42::7", "203.0.113.5", NODE}


def fields(required=None, **optional):
    return st.fixed_dictionaries(required or {}, optional=optional)


def one(*values):
    return st.sampled_from(values)


def few(items):
    return st.lists(items, max_size=3)


NAMES = one("web", "peers", "near", "x" * 63)
NUMBERS, PROTOCOLS = one(80, 8080, 65535), one("TCP", "TCP", "UDP", "SCTP")
LABELS = one({}, {"app": "web"}, {"app": "db"})
ADDRESSES = one(
    *sorted(OPEN),
    *("10.42.0.66", "::ffff:10.42.0.66", "010.42.0.066", "::FFFF:A2A:42", "10.43.0.66"),
    *(GATEWAY, "10.42.0.99", "127.0.0.1", "fe80::1%0", "db.example", ""),
)
WIDE = [{"name": f"p{n}", "protocol": "TCP", "port": n} for n in range(1, shares.MAX_PORTS + 2)]
SERVICES = st.builds(
    lambda name, notes, spec: service(name, notes, **spec),
    NAMES,
    one(None, {"vk/ignore-network-policy": "true"}),
    fields(
        type=one("NodePort", "ExternalName"),
        clusterIP=one("None", ""),
        ipFamilies=one([], ["IPv6", "IPv4"]),
        externalName=one("web.calm.svc.cluster.local", "x" * 64, "a..b", ""),
        selector=st.none() | LABELS,
        publishNotReadyAddresses=st.booleans(),
        ports=few(
            fields({"protocol": PROTOCOLS, "port": NUMBERS}, name=NAMES, targetPort=NAMES | NUMBERS)
        ),
    ),
)
ENTRIES = fields(
    {"addresses": st.lists(ADDRESSES, min_size=1, max_size=2)},
    conditions=fields(ready=st.none() | st.booleans(), serving=st.booleans()),
    hostname=NAMES,
    targetRef=fields(kind=one("Pod", "Node"), name=NAMES, uid=one("", "uid-near", "calm-uid-near")),
)
ODD_PORTS = few(fields({"protocol": PROTOCOLS}, name=NAMES, port=NUMBERS | one(0, -1, 70_000)))
SLICES = st.builds(
    lambda name, given: endpoint_slice(labels={"kubernetes.io/service-name": name}) | given,
    one("web", "web", "peers"),
    fields(
        {"endpoints": st.lists(ENTRIES, min_size=1, max_size=4) | st.none()},
        addressType=one("IPv4", "IPv6", "FQDN"),
        ports=st.one_of(ODD_PORTS, ODD_PORTS, st.none(), st.builds(lambda: WIDE)),
    ),
)
PODS = st.builds(
    lambda name, address, labels, given: pod(name, address, metadata={"labels": labels}, **given),
    NAMES,
    one(None, None, "10.42.0.7", "fd42::7"),
    LABELS,
    fields(
        ready=st.booleans(),
        phase=one("Pending", "Failed"),
        hostNetwork=st.booleans(),
        hostname=NAMES,
        subdomain=NAMES,
        port=NUMBERS,
    ),
)
EXPRESSIONS = fields(
    {"key": one("app", "tier"), "operator": one("In", "NotIn"), "values": one(["web"], ["db"])}
) | fields({"key": one("app", "tier"), "operator": one("Exists", "DoesNotExist")})
POLICIES = st.builds(
    policy,
    one("Ingress", "Egress"),
    fields(matchLabels=LABELS, matchExpressions=few(EXPRESSIONS)),
    few(one({}, {"ports": [{"port": 80}]})),
)


def named(items):
    return st.lists(items, max_size=3, unique_by=key_of)


SHOP = fields(
    {
        "services": named(SERVICES).map(lambda found: found or [service()]),
        "slices": few(SLICES),
        "pods": named(PODS),
        "policies": st.lists(POLICIES, max_size=2),
    }
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 70_000) | one("", "a/b", "None", "TCP", "é", "::"),
    lambda inner: few(inner) | st.dictionaries(one("name", "port", "ports"), inner, max_size=2),
    max_leaves=4,
)


def written(remotes):
    """The objects for these endpoints. A port's number is replaced by the target that it is for."""
    available = [support.replica("a")]
    table = plan(
        remotes, slices.Layout("edge", "vk-edge", {}, {}, available), PortTable(), (), 0
    ).table
    by_port = {port: name for (_, port), name in table.listeners().items()}
    made = plan(remotes, slices.Layout("edge", "vk-edge", {}, table.ports, available), table, (), 0)
    assert made.problems == []
    for _, each in made.objects:
        for port in each.get("ports", []):
            port["port"] = by_port.get(port["port"], port["port"])
    return made.objects


def in_provider(packed, services, listings=()):
    directory, flaws = unpack_directory(packed)
    copies = {
        name: zone.examine(
            name,
            [each for each in services if key_of(each)[0] == name],
            listings if name == "shop" else [],
        )
        for name in PEERING.namespaces
    }
    found = zone.tables(PROVIDER, directory, copies, slices.Layout("edge", "vk-edge", {}, {}, []))
    names = Zone(directory.domain, found.records, {})
    for (namespace, name), kind in ((key, kind) for key in found.records for kind in ("A", "SRV")):
        query = dns.message.make_query(f"{name}.{namespace}.svc.cluster.local", kind)
        asked = messages.parse(query.to_wire())
        try:
            answer = look_up(
                names, Client("calm", "", "", ()), asked.question.name, RdataType[kind]
            )
        except dns.exception.DNSException:  # The resolver answers this one query with SERVFAIL.
            assert found.records[namespace, name].external_name
            continue
        if isinstance(answer, Answer):
            assert dns.message.from_wire(messages.render(asked, answer, datagram=True))
    return SimpleNamespace(flaws=flaws, records=found.records, objects=written(found.remotes))


def both(shop):
    objects = {kind: [*shop.get(kind, []), *CALM[kind], *VAULT[kind]] for kind in CALM}
    consumer = Consumer(**objects, given=CONSUMER)
    packed, _ = shares.pack_what_fits(Directory("cluster.local", services=consumer.exported))
    managed = {"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"}
    listings = [
        each | {"metadata": meta("listing", each["metadata"]["labels"] | managed)}
        for each in shop.get("slices", [])
    ]
    return consumer, in_provider(packed, objects["services"], listings)


def calm_part(provider):
    records = {key: each for key, each in provider.records.items() if key[0] == "calm"}
    return records, [each for key, each in provider.objects if key[0] == "calm"]


def seen_by_calm(consumer, provider):
    return (
        [each for each in consumer.exported if each.namespace == "calm"],
        [each for key, each in written(consumer.remotes) if key[0] == "calm"],
        [each for each in consumer.problems if each.service[0] == "calm"],
        consumer.reaches(Target("calm", "web", "any", 8080, "TCP"), "calm/far"),
        calm_part(provider),
    )


ALONE = both({})
UNDISTURBED = seen_by_calm(*ALONE)


@SEEDED
@given(SHOP)
def test_a_namespace_changes_nothing_for_another_and_reaches_no_isolated_pod(shop):
    consumer, provider = both(shop)
    assert seen_by_calm(consumer, provider) == UNDISTURBED
    assert provider.flaws == {}
    assert not any("vk cannot handle it" in each.message for each in consumer.problems)
    exported = {each.key for each in consumer.exported}
    assert set(map(key_of, shop["services"])) - exported <= {e.service for e in consumer.problems}
    for described in consumer.access.namespaces["shop"].exported:
        for name in slices.targets([slices.Remote(described, None)]):
            target = Target.parse(name)
            found = consumer.reaches(target, "calm/far")
            for address in found if isinstance(found, list) else ():
                assert address in OPEN
                assert address != NODE or target[3:] not in ((80, "TCP"), (8080, "TCP"))


def spoilt(data, value):
    """`value`, with one part at any depth replaced by any JSON."""
    keys = (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else []
    )
    if not keys or not data.draw(st.integers(0, 7)):
        return data.draw(JSON)
    key, changed = data.draw(st.sampled_from(keys)), value.copy()
    changed[key] = spoilt(data, value[key])
    return changed


@SEEDED
@given(st.data())
def test_any_json_in_a_slice_or_an_entry_of_the_directory_costs_no_other_namespace(data):
    listing = endpoints.trim_slice(NEAR) | spoilt_fields(data, NEAR)
    assert seen_by_calm(*both({"services": [service()], "slices": [listing]})) == UNDISTURBED

    entries = msgspec.to_builtins(ALONE[0].exported)
    entry = spoilt(data, entries[-1] | {"namespace": "exposed"})
    packed = pack({"domain": "cluster.local", "services": [entry, *entries]})
    assert calm_part(in_provider(packed, CALM["services"])) == calm_part(ALONE[1])


def spoilt_fields(data, listing):
    name = data.draw(one("endpoints", "ports"))
    return {name: spoilt(data, listing[name])}
