"""The agent in a provider of its own, whose default Pod Security level is strict."""

import pytest

from tests.e2e.changing.provided import MAX_RESIDENT, Provided
from tests.lab import pod, wait_for
from tests.lab.manifests import resource
from vk.kube.quantity import MILLI
from vk.node import usage

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(provider_pod_security="restricted") as lab:
        yield lab


def test_only_an_explicit_level_is_looser_than_the_providers_default(lab, provider):
    with Provided(lab) as release:
        assert release.install()["ok"] and release.level() == "restricted"
        assert release.install(podSecurity="privileged")["ok"] and release.level() == "privileged"
        assert release.install()["ok"] and release.level() == "restricted"
        assert release.is_bound(release.own) and not provider.list("resourcequota", release.own)
        wait_for(lambda: not provider.list("namespace", labels="vk/probe"))


def test_a_shared_namespace_is_free_once_its_peering_has_gone_and_then_taken_again(lab):
    """The API server must go on following RoleBindings after the last such policy is deleted."""
    with Provided(lab) as admin:
        shared = admin.existing("shared")
        offload = [f"ci={shared}"]
        with Provided(lab, offload=offload) as first:
            assert first.install()["ok"]
        wait_for(lambda: not first.is_bound(shared))
        with Provided(lab, offload=offload) as second, Provided(lab, offload=offload) as third:
            assert second.install()["ok"]
            assert f"another peering, {second.name}, uses" in third.install()["message"]
            assert not third.is_bound(shared)


def test_it_stays_small_beside_600_pods_of_other_tenants(lab, provider):
    def counted():
        published = provider.get("configmap", usage.config_map_name(release.name), release.home)
        return sum(usage.unpack(published).nodes[each]["pods"] for each in nodes) // MILLI

    nodes = [f"no-kubelet-{n}" for n in range(20)]
    env = [{"name": f"SETTING_{n}", "value": "x" * 40} for n in range(40)]
    with Provided(lab, invitation={"enabled": True}) as release:
        assert release.install()["ok"]
        release.memory()
        tenant = release.existing("tenant", "baseline")
        wait_for(lambda: provider.get("serviceaccount", "default", tenant))
        for name in nodes:
            provider.create(resource("v1", "Node", name))
        for n in range(600):
            placed = pod(f"p{n}", nodeName=nodes[n % len(nodes)], container={"env": env})
            placed["spec"]["terminationGracePeriodSeconds"] = 0
            provider.create(placed, tenant)
        wait_for(lambda: counted() == 600)
        assert release.memory() < MAX_RESIDENT

        # A new agent gets them all in one list.
        first = release.agent()["metadata"]["name"]
        provider.delete("pod", first, release.home)
        provider.wait_gone("pod", first, release.home)
        provider.delete("configmap", usage.config_map_name(release.name), release.home)
        wait_for(lambda: counted() == 600)
        release.memory("VmHWM")
        wait_for(lambda: release.memory() < MAX_RESIDENT, timeout=15, interval=3)
        for name in nodes:
            provider.delete("node", name)
