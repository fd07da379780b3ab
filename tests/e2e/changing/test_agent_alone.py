"""The agent in a provider of its own, whose default Pod Security level is strict."""

import pytest

from tests.e2e.changing.provided import Provided
from tests.lab import wait_for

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
