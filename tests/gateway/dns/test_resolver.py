import asyncio
from dataclasses import replace

import dns.message
import dns.name
import pytest
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from tests.gateway.dns.support import PLAIN, SERVICES, ZONE, data, lines, reply_to
from vk.gateway.dns import Service, resolver
from vk.gateway.dns.resolver import Resolver

SHOP = "shop.svc.cluster.local."
SOA = "SOA ns.test. admin.test. 1 2 3 4 5"


class Scene:
    """A resolver whose upstream gives the same reply to every question."""

    def __init__(self, *records, domain="cluster.local", **sections):
        self.zone, self.asked = ZONE, []
        self.answering = asyncio.Event()
        self.answering.set()

        async def ask(name, kind):
            self.asked.append(str(name))
            await self.answering.wait()
            return reply_to(dns.message.make_query(name, kind), *records, **sections)

        self.resolver = Resolver(lambda: self.zone, domain, ask)

    async def resolve(self, name, kind="A", source="10.42.0.20"):
        return await self.resolver.resolve(source, PLAIN, dns.name.from_text(name), RdataType[kind])


async def test_a_name_under_the_consumers_domain_is_never_forwarded():
    scene = Scene(f"redis.{SHOP} A 10.43.6.6")
    assert (await scene.resolve(f"redis.{SHOP}")).rcode == Rcode.NXDOMAIN
    assert scene.asked == []


async def test_an_external_name_is_followed_within_the_zone():
    answer = await Scene().resolve(f"alias.{SHOP}")
    assert lines(answer.records) == [f"alias.{SHOP} CNAME db.{SHOP}", f"db.{SHOP} A 10.43.0.5"]


async def test_an_external_name_is_followed_out_of_the_zone():
    chain = ["www.example.test. CNAME cdn.example.test.", "cdn.example.test. A 192.0.2.1"]
    answer = await Scene(*reversed(chain)).resolve(f"outside.{SHOP}")
    assert lines(answer.records) == [f"outside.{SHOP} CNAME www.example.test.", *chain]


@pytest.mark.parametrize(
    ("target", "rcode", "addresses"),
    [("db", Rcode.NOERROR, [f"db.{SHOP} A 10.43.0.5"]), ("redis", Rcode.NXDOMAIN, [])],
)
async def test_a_forwarded_alias_into_the_domain_means_the_consumers_name(target, rcode, addresses):
    alias = f"www.example.test. CNAME {target}.{SHOP}"
    answer = await Scene(alias, f"{target}.{SHOP} A 10.43.6.6").resolve("www.example.test")
    assert (answer.rcode, lines(answer.records)) == (rcode, [alias, *addresses])


async def test_records_that_were_not_asked_for_are_dropped():
    stray = [f"db.{SHOP} A 10.43.6.6"]
    wanted = f"example.test. MX 1 db.{SHOP}"
    scene = Scene(wanted, *stray, authority=stray, additional=stray)
    answer = await scene.resolve("example.test", "MX")
    assert lines(answer.records + answer.authority + answer.additional) == [wanted]


async def test_absence_is_passed_on_with_its_own_soa():
    scene = Scene(rcode="NXDOMAIN", authority=[f"cluster.local. {SOA}", f"test. {SOA}"])
    answer = await scene.resolve("nothing.test")
    assert (answer.rcode, lines(answer.authority)) == (Rcode.NXDOMAIN, [f"test. {SOA}"])


@pytest.mark.parametrize("domain", ["cluster.local", "cloud.example"])
async def test_the_providers_services_have_a_spelling_of_their_own(domain):
    front, real = f"cache.infra.svc.{domain}.", f"db.shop.svc.{domain}."
    scene = Scene(f"{front} CNAME {real}", f"{real} A 10.43.6.6", domain=domain)
    answer = await scene.resolve("cache.infra.svc.provider.vk")
    assert scene.asked == [front]
    assert lines(answer.records) == [
        "cache.infra.svc.provider.vk. CNAME db.shop.svc.provider.vk.",
        "db.shop.svc.provider.vk. A 10.43.6.6",
    ]


async def test_the_providers_srv_and_ptr_records_point_at_that_spelling():
    scene = Scene(
        f"_sql._tcp.db.{SHOP} SRV 0 100 5432 db.{SHOP}", f"6.6.43.10.in-addr.arpa. PTR db.{SHOP}"
    )
    found = await scene.resolve("_sql._tcp.db.shop.svc.provider.vk", "SRV")
    assert data(found.records) == ["0 100 5432 db.shop.svc.provider.vk."]
    found = await scene.resolve("6.6.43.10.in-addr.arpa", "PTR")
    assert data(found.records) == ["db.shop.svc.provider.vk."]


async def test_a_service_that_the_provider_lacks_does_not_exist():
    scene = Scene(rcode="NXDOMAIN", authority=[f"cluster.local. {SOA}"])
    answer = await scene.resolve("db.shop.svc.provider.vk")
    assert (answer.rcode, str(answer.authority[0].name)) == (Rcode.NXDOMAIN, "svc.provider.vk.")


@pytest.mark.parametrize(
    ("name", "records"),
    [
        (f"loop.{SHOP}", []),
        (f"outside.{SHOP}", [f"www.example.test. CNAME outside.{SHOP}"]),
        ("a.test", ["a.test. CNAME b.test.", "b.test. CNAME a.test."]),
        (f"overlong.{SHOP}", []),
        (".".join(["x" * 58] * 4) + ".x.svc.provider.vk", []),
    ],
)
async def test_loops_and_impossible_names_fail(name, records):
    assert (await Scene(*records).resolve(name)).rcode == Rcode.SERVFAIL


async def test_a_new_service_is_answered_once_it_has_its_address():
    scene = Scene()
    asking = asyncio.create_task(scene.resolve(f"new.{SHOP}"))
    await asyncio.sleep(0)
    scene.zone = replace(ZONE, services=SERVICES | {("shop", "new"): Service(("10.43.0.77",))})
    assert data((await asking).records) == ["10.43.0.77"]


async def test_a_service_that_gets_no_address_fails_without_being_denied(monkeypatch):
    monkeypatch.setattr(resolver, "PENDING_SECONDS", 0.01)
    assert (await Scene().resolve(f"new.{SHOP}")).rcode == Rcode.SERVFAIL


async def test_one_pods_slow_queries_hold_up_neither_the_zone_nor_other_pods():
    scene = Scene("a.test. A 192.0.2.1")
    scene.answering.clear()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(resolver.MAX_FORWARDED_EACH):
            tasks.create_task(scene.resolve("a.test"))
        other = tasks.create_task(scene.resolve("a.test", source="10.42.0.21"))
        await asyncio.sleep(0)
        assert (await scene.resolve("a.test")).rcode == Rcode.SERVFAIL
        assert data((await scene.resolve(f"db.{SHOP}")).records) == ["10.43.0.5"]
        scene.answering.set()
    assert data(other.result().records) == ["192.0.2.1"]
    assert data((await scene.resolve("a.test")).records) == ["192.0.2.1"]
