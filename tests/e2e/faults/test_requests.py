"""Requests that are refused, slowed, half carried out or sent through a proxy."""

import asyncio
import random
from collections import Counter

import pytest

from tests.e2e.faults.proxies import Forward, Meddler
from tests.e2e.faults.scene import kubeconfig_with, open_stream
from tests.lab import unique, wait_for

pytestmark = pytest.mark.usefixtures("overlapping")

SOAK = pytest.mark.soak


def walled_in(scene, *clusters):
    machine = scene.machine()
    for cluster in clusters:
        scene.enter_context(scene.lab.firewall(machine, cluster))
    return machine


def start_behind_meddlers(scene):
    clusters = scene.consumer, scene.provider
    near, far = (scene.enter_context(Meddler(scene.lab, cluster)) for cluster in clusters)
    env = kubeconfig_with(scene.lab, consumer={"server": near.url}, provider={"server": far.url})
    machine = walled_in(scene, *clusters)
    return scene.start("--supervisor", near.address, machine=machine, env=env), (near, far)


def meddle(meddlers, how):
    for meddler in meddlers:
        meddler.meddle = how


def come_and_go(site):
    """Jobs run to their end, and a pod is made and deleted."""
    jobs = [site.start_job(unique("job")) for _ in range(2)]
    name = site.run_pod(unique("passing"))["metadata"]["name"]
    site.consumer.delete("pod", name, site.namespace)
    site.consumer.wait_gone("pod", name, site.namespace)
    for job in jobs:
        site.wait_for_job(job)


@pytest.mark.soak
def test_work_goes_on_through_429s_and_5xx(scene):
    site, meddlers = start_behind_meddlers(scene)
    dice, refused = random.Random(5), Counter()

    async def refuse_a_fifth(call):
        call.refusal = dice.choice([429, 429, 500, 502, 503, 504, *[None] * 24])
        refused[call.refusal] += 1

    meddle(meddlers, refuse_a_fifth)
    for meddler in meddlers:
        meddler.break_watches()
    come_and_go(site)
    wait_for(lambda: refused[429] and refused.keys() - {429, None})
    meddle(meddlers, None)
    site.check()


@SOAK
def test_a_server_that_takes_five_seconds_for_everything_is_still_used(scene):
    site, meddlers = start_behind_meddlers(scene)

    async def dawdle(call):
        await asyncio.sleep(5)

    meddle(meddlers, dawdle)
    site.wait_for_job(site.start_job("patient"))
    assert site.metric("vk_provider_reachable")
    meddle(meddlers, None)
    site.check()


def test_writes_whose_answers_are_lost_take_effect_once(scene):
    site, meddlers = start_behind_meddlers(scene)
    writes = Counter()

    async def lose_every_answer_to_a_write_of_pods(call):
        # A dry run writes nothing, and without its answer vk would not create a Job's copy.
        is_write = call.method != "GET" and "dryRun" not in call.query
        call.lose_answer = is_write and "/pods" in call.path
        writes[call.method] += call.lose_answer

    meddle(meddlers, lose_every_answer_to_a_write_of_pods)
    come_and_go(site)
    meddle(meddlers, None)
    assert all(writes[method] for method in ("POST", "PATCH", "DELETE"))
    site.check()


def test_expired_watches_and_slow_paged_lists_miss_no_change(scene):
    site, meddlers = start_behind_meddlers(scene)
    site.run_pod("unwanted")
    seen = Counter()

    async def refuse_watches_and_lists(call):
        call.refusal = 503 if call.is_watch or "limit" in call.query else None

    async def expire_then_page(call):
        place = call.path, call.query.get("fieldSelector") or call.query.get("labelSelector")
        if call.is_watch and not seen["watch", place]:
            seen["watch", place] += 1
            call.query["resourceVersion"] = "1"  # The real server then answers 410.
        elif "limit" in call.query and site.name in str(place):
            call.query["limit"] = "1"
            await asyncio.sleep(1)
            if "continue" in call.query:
                seen["page", place] += 1
                call.refusal = 410 if seen["page", place] == 1 else None  # An expired token.

    meddle(meddlers, refuse_watches_and_lists)
    for meddler in meddlers:
        meddler.break_watches()
    scene.consumer.delete("pod", "unwanted", site.namespace, grace=0)
    site.finish_busy_job()
    with scene.timed("watches expired, lists slow: changes caught up"):
        meddle(meddlers, expire_then_page)
        site.wait_for_job("busy")
        scene.provider.wait_gone("pod", "unwanted", site.remote_namespace)
    wait_for(lambda: seen["page", ("/api/v1/pods", f"spec.nodeName={site.name}")] > 1)
    consumer_id = scene.consumer.get("namespace", "kube-system")["metadata"]["uid"]
    copies = f"vk/peering={site.name},vk/consumer={consumer_id}"
    path = f"/api/v1/namespaces/{site.remote_namespace}/pods"
    wait_for(lambda: seen["page", (path, copies)] > 1)
    site.check()


@pytest.mark.parametrize(
    "way",
    ["HTTPS_PROXY", pytest.param("https_proxy", marks=SOAK), pytest.param("socks5", marks=SOAK)],
)
def test_requests_streams_and_tunnels_go_through_a_proxy_and_outlast_its_faults(scene, way):
    lab, proxy = scene.lab, scene.enter_context(Forward(scene.lab))
    socks = {"proxy-url": f"socks5://{proxy.address}"}
    env = {way: f"http://{proxy.address}"}
    if way == "socks5":
        env = kubeconfig_with(lab, consumer=socks, provider=socks)
    site = scene.start(machine=walled_in(scene, scene.consumer, scene.provider), env=env)
    open_stream(scene, site)
    proxy.broken = True
    site.restart(wait=False)
    wait_for(lambda: "the proxy failed" in site.log())
    proxy.broken = False
    site.check()


@pytest.mark.parametrize("variable", ["NO_PROXY", pytest.param("no_proxy", marks=SOAK)])
def test_a_cidr_in_no_proxy_keeps_one_cluster_off_the_proxy(scene, variable):
    proxy = scene.enter_context(Forward(scene.lab))
    env = {"HTTPS_PROXY": proxy.address, variable: ", ".join(scene.consumer.addresses)}
    site = scene.start(machine=walled_in(scene, scene.provider), env=env)
    site.check()
    assert proxy.hosts == {scene.provider.servers[0].ip}


@SOAK
def test_a_silent_cut_of_the_way_to_the_proxy_heals(scene):
    proxy = scene.enter_context(Forward(scene.lab))
    site = scene.start(env={"HTTPS_PROXY": proxy.address})
    with scene.lab.cut(site.machine, scene.lab.workstation, port=proxy.address.split(":")[-1]):
        wait_for(lambda: "lost the Lease" in site.log() and not site.metric("vk_provider_reach"))
        site.finish_busy_job()
    with scene.timed("proxy back after a silent cut: status caught up"):
        site.wait_for_job("busy")
    site.check()
