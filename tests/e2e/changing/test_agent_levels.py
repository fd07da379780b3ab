"""The Pod Security level that the agent gives a namespace under a strict default."""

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
